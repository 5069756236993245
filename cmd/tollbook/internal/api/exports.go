package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/schemas"
)

// ExportParams says which documents to export, and how.
type ExportParams struct {
	Period string `query:"period" doc:"A month such as 2026-11: its invoices, and the credit notes against them."`
	Number string `query:"number" pattern:"^[A-Za-z0-9_-]{0,19}[A-Za-z_-][0-9]{6,18}$" patternDescription:"a number such as INV-000012 or CN-000003" doc:"In place of period: an invoice with its credit notes, or one credit note."`
	Format string `query:"format" enum:"json,csv,focus,html,stripe" default:"json"`
}

type exportRequest struct {
	ExportParams
	Tenant string `query:"tenant" maxLength:"1024"`
	Issuer string `query:"issuer" maxLength:"1000" doc:"The seller's name, and on further lines its address, for invoices that were issued with no seller. The default is the server's --issuer."`
}

type tenantExportRequest struct {
	ObjectID
	ExportParams
}

// exportHandlers serves invoices and credit notes as files.
type exportHandlers struct {
	ledger  *billing.Ledger
	tenants tenantDirectory
	issuer  string
}

func mountExports(r *router, b *Backend) {
	h := exportHandlers{b.Ledger, tenantsOf(b), b.Issuer}
	file := func(op huma.Operation) huma.Operation {
		content := map[string]*huma.MediaType{}
		for _, f := range export.Formats {
			content[f.MediaType] = &huma.MediaType{Schema: &huma.Schema{Description: "As the format says."}}
		}
		headers := map[string]*huma.Header{}
		for _, name := range []string{"Content-Type", "Content-Length", "Content-Disposition", "X-Content-Type-Options"} {
			headers[name] = &huma.Header{Schema: &huma.Schema{Type: huma.TypeString}}
		}
		op.Responses = map[string]*huma.Response{"200": {Description: "The file.", Headers: headers, Content: content}}
		return op
	}
	register(r, file(operation("GET /exports", "Export invoices and credit notes", tokens.RoleFinance)), h.export)
	register(r, file(objectOperation("GET /tenants/{id}/exports", "Export a tenant's invoices and credit notes", tokens.RoleFinance, tokens.RoleTenant)),
		func(ctx context.Context, in *tenantExportRequest) (*huma.StreamResponse, error) {
			return h.export(ctx, &exportRequest{ExportParams: in.ExportParams, Tenant: in.id})
		})
}

func (h exportHandlers) export(ctx context.Context, in *exportRequest) (*huma.StreamResponse, error) {
	if (in.Period == "") == (in.Number == "") {
		return nil, huma.Error400BadRequest("give either a period, such as 2026-11, or a number, such as INV-000012")
	}
	find := h.statementsOfPeriod
	if in.Number != "" {
		find = h.statementOfNumber
	}
	statements, err := find(ctx, in)
	if err != nil {
		return nil, err
	}
	batch := export.Batch{Issuer: cmp.Or(in.Issuer, h.issuer), Statements: func(each func(*export.Statement) error) error {
		return statements(func(s *export.Statement) (err error) {
			if in.Format == "stripe" {
				if s.Customer, err = h.customerOf(ctx, &s.Invoice); err != nil {
					return err
				}
			}
			if callerOf(ctx).role == tokens.RoleTenant {
				hideActors(s.Credits)
			}
			return each(s)
		})
	}}
	format := export.Formats[in.Format]
	// The file's name needs no escaping: it is made of a number or a period, and both have been checked.
	name := cmp.Or(in.Number, "invoices-"+in.Period) + format.Extension
	headers := map[string]string{"Content-Type": format.MediaType, "Content-Disposition": `attachment; filename="` + name + `"`, "X-Content-Type-Options": "nosniff"}
	return spilledResponse(headers, func(w io.Writer) error { return format.Write(w, batch) })
}

func (h exportHandlers) statementsOfPeriod(ctx context.Context, in *exportRequest) (export.Statements, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err != nil {
		return nil, err
	}
	q := billing.Query{Period: period, Tenant: in.Tenant}
	first, err := h.ledger.Invoices(ctx, billing.Query{Period: period, Tenant: in.Tenant, Limit: 1})
	if err != nil {
		return nil, err
	}
	if len(first) == 0 {
		return export.List(), h.checkClosed(ctx, q)
	}
	notes, err := h.ledger.CreditNotes(ctx, q)
	against := map[string][]billing.CreditNote{}
	for _, n := range notes {
		against[n.Invoice] = append(against[n.Invoice], n)
	}
	return func(each func(*export.Statement) error) error {
		return h.ledger.EachInvoice(ctx, q, func(inv *billing.Invoice) error {
			return each(&export.Statement{Invoice: *inv, Credits: against[inv.Number]})
		})
	}, err
}

// checkClosed fails for an open period or an unknown tenant, whose empty export would look like a month in which nothing was owed.
func (h exportHandlers) checkClosed(ctx context.Context, q billing.Query) error {
	if q.Tenant != "" {
		if err := checkBilledTenant(ctx, h.ledger, h.tenants, q.Tenant); err != nil {
			return err
		}
	}
	if closed, err := h.ledger.IsClosed(ctx, q.Period, q.Tenant); err != nil || closed {
		return err
	}
	return huma.Error409Conflict(fmt.Sprintf("%s is not closed, so it has no invoices yet; see `tollbook bill close`", q.Period))
}

func (h exportHandlers) statementOfNumber(ctx context.Context, in *exportRequest) (export.Statements, error) {
	// Another tenant's document gets the same answer, so that nobody learns that it exists.
	missing := huma.Error404NotFound("there is no such invoice or credit note")
	number, s := in.Number, export.Statement{}
	notes, err := h.ledger.CreditNotes(ctx, billing.Query{Tenant: in.Tenant})
	if err != nil {
		return nil, err
	}
	s.Credits = slices.DeleteFunc(notes, func(n billing.CreditNote) bool { return n.Number != number && n.Invoice != number })
	if i := slices.IndexFunc(s.Credits, func(n billing.CreditNote) bool { return n.Number == number }); i >= 0 {
		s.CreditsOnly, s.Credits, number = true, s.Credits[i:i+1], s.Credits[i].Invoice
	}
	s.Invoice, err = h.ledger.Invoice(ctx, number)
	if errors.Is(err, billing.ErrNotFound) || errors.Is(err, billing.ErrInvalid) || err == nil && (s.Number != number || in.Tenant != "" && s.Tenant != in.Tenant) {
		return nil, missing
	}
	return export.List(s), err
}

// customerOf returns an invoice's external_id. An issued invoice never changes, so for
// one that has none it returns the tenant's of today.
func (h exportHandlers) customerOf(ctx context.Context, inv *billing.Invoice) (string, error) {
	if inv.ExternalID != "" || strings.HasPrefix(inv.Tenant, schemas.AnonymousPrefix) {
		return inv.ExternalID, nil
	}
	tenant, err := h.tenants.configured(ctx, inv.Tenant)
	return tenant.ExternalID, err
}
