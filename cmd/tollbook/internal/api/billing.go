package api

import (
	"context"
	"errors"
	"net/http"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/overview"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// Due takes the place of the period in a close's path, and means every period that has ended.
const Due = "due"

// The problem types by which a client tells why nothing was issued. All have the status 409.
const (
	ProblemNotApproved = "urn:tollbook:amounts-changed"
	ProblemRestored    = "urn:tollbook:restored"
	ProblemUndatedEdit = "urn:tollbook:undated-edit"
)

// typedRefusal gives those refusals their types, and returns any other error as it is.
func typedRefusal(err error) error {
	for problemType, refusal := range map[string]error{
		ProblemNotApproved: billing.ErrNotApproved, ProblemRestored: billing.ErrRestored, ProblemUndatedEdit: billing.ErrUndatedEdit,
	} {
		if errors.Is(err, refusal) {
			return &huma.ErrorModel{Type: problemType, Title: http.StatusText(http.StatusConflict), Status: http.StatusConflict, Detail: err.Error()}
		}
	}
	return err
}

// MaxInvoices is the most invoices in a page, as [InvoiceParams] declares it.
const MaxInvoices = 1000

// PeriodParams says which tenant's period is meant, and how long to wait for its records.
type PeriodParams struct {
	Tenant string `query:"tenant" maxLength:"1024" doc:"Only this tenant."`
	WaitMS int64  `query:"wait_ms" default:"10000" minimum:"0" maximum:"3600000" doc:"How long streams get to deliver what they have written."`
}

type closeRequest struct {
	Period string `path:"period" doc:"Each tenant's period that starts in a month such as 2026-11, or the date of a second one; or due, for all that have ended."`
	PeriodParams
	OmitInvoices bool   `query:"omit_invoices" doc:"Answer with no invoices, for a caller that pages through GET /v1/invoices."`
	Preview      string `query:"preview" maxLength:"64" doc:"The id of a preview of the same period and tenant. If the amounts differ from it, the answer is 409 and nothing is issued."`
}

// Resolve refuses an empty preview, or a script whose variable is unset would close with no approval.
func (in *closeRequest) Resolve(ctx huma.Context) []error {
	if u := ctx.URL(); in.Preview == "" && u.Query().Has("preview") {
		return []error{&huma.ErrorDetail{Location: "query.preview", Message: "it is empty; give a preview's id, or leave it out"}}
	}
	return nil
}

type previewRequest struct {
	Period string `path:"period" doc:"Each tenant's period that starts in a month such as 2026-11, or the date of a second one."`
	PeriodParams
}

// InvoiceParams picks a page of invoices.
type InvoiceParams struct {
	Period string `query:"period" doc:"A month such as 2026-11."`
	Limit  int    `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After  string `query:"after" doc:"The next of the page before."`
	Prefer string `header:"Prefer" doc:"With return=minimal, each invoice has no parts, and no lines but its corrections. Such a page is much quicker."`
}

// PreferBrief is the Prefer header that asks for invoices with only their totals and corrections.
const PreferBrief = "return=minimal"

type invoicesRequest struct {
	Tenant string `query:"tenant" maxLength:"1024"`
	InvoiceParams
}

type tenantInvoicesRequest struct {
	ObjectID
	InvoiceParams
}

// InvoicePage is invoices by number, and the credit notes against them.
type InvoicePage struct {
	Invoices    []billing.Invoice    `json:"invoices"`
	CreditNotes []billing.CreditNote `json:"credit_notes"`
	Next        string               `json:"next,omitempty"`
}

// InvoiceNumber names an invoice in a path.
type InvoiceNumber struct {
	Number string `path:"number" doc:"Such as INV-000012."`
}

type estimateRequest struct {
	ObjectID
	Period string `path:"period" doc:"The tenant's period that starts in a month such as 2026-11, or the date of a second one."`
}

// Estimate is a tenant's invoices for a period, one for each currency. Each says whether it is provisional.
type Estimate struct {
	Invoices []billing.Invoice `json:"invoices"`
}

// billingHandlers serves periods, invoices and credit notes.
type billingHandlers struct {
	ledger  *billing.Ledger
	tenants tenantDirectory
	drain   func(context.Context) error
	closed  func(billing.Result, error)
	// overview may be showing the amounts of a preview that a close has refused.
	overview *overview.Reader
}

func mountBilling(r *router, b *Backend) {
	h := billingHandlers{b.Ledger, tenantsOf(b), b.Drain, b.Closed, b.Overview}
	handleWithInvoices(r, operation("POST /periods/{period}/close", "Invoice each tenant whose period has ended and is proven", tokens.RoleFinance), h.closePeriod)
	handleWithInvoices(r, operation("GET /periods/{period}/preview", "Price what has arrived, and issue nothing", tokens.RoleFinance), h.preview)
	handle(r, objectOperation("GET /tenants/{id}/estimates/{period}", "Price what has arrived of a tenant's period", tokens.RoleFinance, tokens.RoleTenant), h.estimate)
	handle(r, operation("GET /numbering", "Show the last numbers of invoices and credit notes, and any restores", tokens.RoleFinance),
		func(ctx context.Context, _ *struct{}) (billing.Numbering, error) {
			return h.ledger.Series.Numbering(ctx)
		})
	handle(r, operation("POST /numbering/confirm", "Confirm the last numbers that were issued before a restore", tokens.RoleFinance),
		func(ctx context.Context, in *body[billing.LastNumbers]) (billing.Numbering, error) {
			return h.ledger.Series.Confirm(ctx, in.Body, callerOf(ctx).name)
		})
	handle(r, operation("GET /invoices", "List invoices and their credit notes", tokens.RoleFinance),
		func(ctx context.Context, in *invoicesRequest) (InvoicePage, error) {
			return h.invoices(ctx, in.Tenant, in.InvoiceParams)
		})
	handle(r, operation("GET /invoices/{number}", "Show an invoice", tokens.RoleFinance),
		func(ctx context.Context, in *InvoiceNumber) (billing.Invoice, error) {
			return h.ledger.Invoice(ctx, in.Number)
		})
	handle(r, operation("POST /invoices/{number}/credits", "Issue a credit note, once for each id", tokens.RoleFinance), h.credit)
	handle(r, operation("POST /invoices/{number}/void", "Void an invoice and, if asked, issue it again, once for each id", tokens.RoleFinance), h.void)
	handle(r, objectOperation("GET /tenants/{id}/invoices", "List a tenant's invoices and their credit notes", tokens.RoleFinance, tokens.RoleTenant), h.tenantInvoices)
}

func (h billingHandlers) closePeriod(ctx context.Context, in *closeRequest, add func(*billing.Invoice) error) (result billing.Result, err error) {
	req, closePeriods := billing.CloseRequest{Tenant: in.Tenant, Actor: callerOf(ctx).name, Preview: in.Preview, OmitInvoices: true}, h.ledger.CloseDue
	if in.Period != Due {
		if req.Period, err = billing.ParsePeriod(in.Period); err != nil {
			return result, err
		}
		closePeriods = h.ledger.Close
	}
	req.Wait = waitForSpool(ctx, h.drain, in.WaitMS)
	result, err = closePeriods(ctx, req)
	if errors.Is(err, billing.ErrNotApproved) {
		h.overview.Forget(req.Period)
	}
	if h.closed != nil && !errors.Is(err, billing.ErrInvalid) && !errors.Is(err, billing.ErrNotFound) && !errors.Is(err, billing.ErrNotApproved) {
		h.closed(result, err)
	}
	for _, period := range result.Periods() {
		if err == nil && !in.OmitInvoices {
			err = h.ledger.EachInvoice(ctx, billing.Query{Period: period, Tenant: in.Tenant, Live: true}, add)
		}
	}
	return result, typedRefusal(err)
}

func (h billingHandlers) preview(ctx context.Context, in *previewRequest, add func(*billing.Invoice) error) (billing.Preview, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return billing.Preview{}, err
	}
	return h.ledger.PreviewEach(ctx, period, in.Tenant, waitForSpool(ctx, h.drain, in.WaitMS), add)
}

func (h billingHandlers) invoices(ctx context.Context, tenant string, in InvoiceParams) (page InvoicePage, err error) {
	q := billing.Query{Tenant: tenant, After: in.After, Limit: in.Limit + 1, Brief: strings.Contains(in.Prefer, PreferBrief)}
	if in.Period != "" {
		if q.Period, err = billing.ParsePeriod(in.Period); err != nil {
			return page, err
		}
	}
	if page.Invoices, err = h.ledger.Invoices(ctx, q); err != nil {
		return page, err
	}
	if len(page.Invoices) > in.Limit {
		page.Invoices, page.Next = page.Invoices[:in.Limit], page.Invoices[in.Limit-1].Number
	}
	q.Limit = in.Limit
	page.CreditNotes, err = h.ledger.CreditNotes(ctx, q)
	return page, err
}

func (h billingHandlers) tenantInvoices(ctx context.Context, in *tenantInvoicesRequest) (InvoicePage, error) {
	if err := checkBilledTenant(ctx, h.ledger, h.tenants, in.id); err != nil {
		return InvoicePage{}, err
	}
	page, err := h.invoices(ctx, in.id, in.InvoiceParams)
	hideActors(page.CreditNotes)
	return page, err
}

// checkBilledTenant returns a 404 for a tenant that neither exists nor has an invoice. Invoices outlast a deleted tenant.
func checkBilledTenant(ctx context.Context, ledger *billing.Ledger, tenants tenantDirectory, tenant string) error {
	first, err := ledger.Invoices(ctx, billing.Query{Tenant: tenant, Limit: 1})
	if err == nil && len(first) == 0 {
		_, err = tenants.standing(ctx, tenant)
	}
	return err
}

// hideActors removes the names of the operator's tokens, which a tenant must not learn.
func hideActors(notes []billing.CreditNote) {
	for i := range notes {
		notes[i].Actor = ""
	}
}

// estimate proves nothing. A proof's cost grows with every tenant's traffic, and its gaps name the operator's nodes.
func (h billingHandlers) estimate(ctx context.Context, in *estimateRequest) (Estimate, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return Estimate{}, err
	}
	if _, err := h.tenants.standing(ctx, in.id); err != nil {
		return Estimate{}, err
	}
	invoices, err := h.ledger.Estimate(ctx, period, in.id)
	if errors.Is(err, billing.ErrNotFound) {
		err = nil // an unlisted tenant that made no request owes nothing
	}
	return Estimate{append([]billing.Invoice{}, invoices...)}, err
}
