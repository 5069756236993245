package api

import (
	"context"
	"errors"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
)

// Due stands in a close's path for every period that has ended.
const Due = "due"

// The types of the refusals to issue that a client acts on. Both have the status 409.
const (
	ProblemNotApproved = "urn:tollbook:amounts-changed"
	ProblemRestored    = "urn:tollbook:restored"
)

// typedRefusal gives those refusals their types, and returns any other error as it is.
func typedRefusal(err error) error {
	for problemType, refusal := range map[string]error{ProblemNotApproved: billing.ErrNotApproved, ProblemRestored: billing.ErrRestored} {
		if errors.Is(err, refusal) {
			return &huma.ErrorModel{Type: problemType, Title: http.StatusText(http.StatusConflict), Status: http.StatusConflict, Detail: err.Error()}
		}
	}
	return err
}

// MaxInvoices is the most invoices in a page, as [InvoiceListing] declares it.
const MaxInvoices = 1000

// PeriodScope is whose period is meant, and how long its records may take.
type PeriodScope struct {
	Tenant string `query:"tenant" maxLength:"1024" doc:"Only this tenant."`
	WaitMS int64  `query:"wait_ms" default:"10000" minimum:"0" maximum:"3600000" doc:"How long streams get to deliver what they have written."`
}

type closeRequest struct {
	Period string `path:"period" doc:"A month such as 2026-11, in each tenant's time zone; or due, for all that have ended."`
	PeriodScope
	OmitInvoices bool   `query:"omit_invoices" doc:"Answer with no invoices, for a caller that pages through GET /v1/invoices."`
	Preview      string `query:"preview" maxLength:"64" doc:"The id of a preview of the same period and tenant. If the amounts differ from it, the answer is 409 and nothing is issued."`
}

// Resolve keeps a script whose variable is unset from closing with no approval.
func (in *closeRequest) Resolve(ctx huma.Context) []error {
	if u := ctx.URL(); in.Preview == "" && u.Query().Has("preview") {
		return []error{&huma.ErrorDetail{Location: "query.preview", Message: "it is empty; give a preview's id, or leave it out"}}
	}
	return nil
}

type previewRequest struct {
	Period string `path:"period" doc:"A month such as 2026-11, in each tenant's time zone."`
	PeriodScope
}

// InvoiceListing picks a page of invoices.
type InvoiceListing struct {
	Period string `query:"period" doc:"A month such as 2026-11."`
	Limit  int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After  string `query:"after" doc:"The next of the page before."`
}

type invoicesRequest struct {
	Tenant string `query:"tenant" maxLength:"1024"`
	InvoiceListing
}

type tenantInvoicesRequest struct {
	Address
	InvoiceListing
}

// InvoicePage is invoices by number, and the credit notes against them.
type InvoicePage struct {
	Invoices    []billing.Invoice    `json:"invoices"`
	CreditNotes []billing.CreditNote `json:"credit_notes"`
	Next        string               `json:"next,omitempty"`
}

// InvoiceAddress names an invoice in a path.
type InvoiceAddress struct {
	Number string `path:"number" doc:"Such as INV-000012."`
}

// Credit asks for a credit note.
type Credit struct {
	ID     string `json:"id" doc:"The caller's own, such as a ticket's number. A retry with it returns the same note."`
	Amount string `json:"amount" doc:"In the invoice's currency, such as 12.50."`
	Reason string `json:"reason"`
}

type creditRequest struct {
	InvoiceAddress
	Body Credit
}

// LineListing names an invoice's line, and picks a page of the records behind it.
type LineListing struct {
	Line  string `path:"line" doc:"Such as INV-000012.3."`
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"10000"`
	After string `query:"after" doc:"The next of the page before. A later page has only records."`
}

type tenantLineRequest struct {
	Address
	LineListing
}

func (r *router) mountBilling() {
	handle(r, operation("POST /v1/periods/{period}/close", "Invoice each tenant whose period has ended and is proven", Finance), r.closePeriod)
	handle(r, operation("GET /v1/periods/{period}/preview", "Price what has arrived, and issue nothing", Finance), r.preview)
	handle(r, operation("GET /v1/invoices", "List invoices and their credit notes", Finance),
		func(ctx context.Context, in *invoicesRequest) (InvoicePage, error) {
			return r.invoices(ctx, in.Tenant, in.InvoiceListing)
		})
	handle(r, operation("GET /v1/invoices/{number}", "Show an invoice", Finance),
		func(ctx context.Context, in *InvoiceAddress) (billing.Invoice, error) {
			return r.Ledger.Invoice(ctx, in.Number)
		})
	handle(r, operation("POST /v1/invoices/{number}/credits", "Issue a credit note, once for each id", Finance),
		func(ctx context.Context, in *creditRequest) (billing.CreditNote, error) {
			note, err := r.Ledger.Credit(ctx, billing.CreditRequest{
				ID: in.Body.ID, Invoice: in.Number, Amount: in.Body.Amount, Reason: in.Body.Reason, Actor: callerOf(ctx).name,
			})
			return note, typedRefusal(err)
		})
	handle(r, operation("GET /v1/lines/{line}", "Show the usage behind an invoice's line", Finance),
		func(ctx context.Context, in *LineListing) (billing.Explanation, error) {
			return r.Ledger.Explain(ctx, billing.ExplainQuery{ID: in.Line, Limit: in.Limit, After: in.After})
		})
	handle(r, addressed("GET /v1/tenants/{id}/invoices", "List a tenant's invoices and their credit notes", Finance, Tenant), r.tenantInvoices)
	handle(r, addressed("GET /v1/tenants/{id}/lines/{line}", "Show the usage behind a line of a tenant's invoice", Finance, Tenant),
		func(ctx context.Context, in *tenantLineRequest) (billing.Explanation, error) {
			e, err := r.Ledger.Explain(ctx, billing.ExplainQuery{ID: in.Line, Tenant: in.id, Limit: r.rows(in.Limit), After: in.After})
			callerOf(ctx).redact(e.HistoryPage)
			return e, err
		})
}

func (r *router) closePeriod(ctx context.Context, in *closeRequest) (result billing.Result, err error) {
	req, closePeriods := billing.CloseRequest{Tenant: in.Tenant, Actor: callerOf(ctx).name, Preview: in.Preview, OmitInvoices: in.OmitInvoices}, r.Ledger.CloseDue
	if in.Period != Due {
		if req.Period, err = billing.ParsePeriod(in.Period); err != nil {
			return result, err
		}
		closePeriods = r.Ledger.Close
	}
	req.Wait = r.waitLeft(ctx, in.WaitMS)
	result, err = closePeriods(ctx, req)
	if r.Closed != nil && !errors.Is(err, billing.ErrInvalid) && !errors.Is(err, billing.ErrNotFound) && !errors.Is(err, billing.ErrNotApproved) {
		r.Closed(result, err)
	}
	return result, typedRefusal(err)
}

func (r *router) preview(ctx context.Context, in *previewRequest) (billing.Preview, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return billing.Preview{}, err
	}
	return r.Ledger.Preview(ctx, period, in.Tenant, r.waitLeft(ctx, in.WaitMS))
}

func (r *router) invoices(ctx context.Context, tenant string, in InvoiceListing) (page InvoicePage, err error) {
	q := billing.Query{Tenant: tenant, After: in.After, Limit: in.Limit + 1}
	if in.Period != "" {
		if q.Period, err = billing.ParsePeriod(in.Period); err != nil {
			return page, err
		}
	}
	if page.Invoices, err = r.Ledger.Invoices(ctx, q); err != nil {
		return page, err
	}
	if len(page.Invoices) > in.Limit {
		page.Invoices, page.Next = page.Invoices[:in.Limit], page.Invoices[in.Limit-1].Number
	}
	q.Limit = in.Limit
	page.CreditNotes, err = r.Ledger.CreditNotes(ctx, q)
	return page, err
}

// tenantInvoices also serves a tenant that has been deleted, since its invoices outlast it.
func (r *router) tenantInvoices(ctx context.Context, in *tenantInvoicesRequest) (InvoicePage, error) {
	first, err := r.Ledger.Invoices(ctx, billing.Query{Tenant: in.id, Limit: 1})
	if err == nil && len(first) == 0 {
		_, err = r.standing(ctx, in.id)
	}
	if err != nil {
		return InvoicePage{}, err
	}
	page, err := r.invoices(ctx, in.id, in.InvoiceListing)
	for i := range page.CreditNotes {
		page.CreditNotes[i].Actor = "" // the names of the operator's tokens are not a tenant's to know
	}
	return page, err
}
