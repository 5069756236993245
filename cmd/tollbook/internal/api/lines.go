package api

import (
	"context"
	"log/slog"
	"net/http"
	"regexp"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// LineFilter names a line, and may keep to some of its breakdown.
type LineFilter struct {
	Line       string `path:"line" doc:"Such as INV-000012.3. Under a tenant it may also be the id of an estimate's line."`
	Day        string `query:"day" maxLength:"10" doc:"Only this one of its days, such as 2026-11-30."`
	Route      string `query:"route" maxLength:"1024" doc:"Only this one of its routes."`
	Credential string `query:"credential" maxLength:"1024" doc:"Only this one of its credentials, as application/credential."`
}

func (f *LineFilter) query(tenant string, limit int) billing.ExplainQuery {
	return billing.ExplainQuery{ID: f.Line, Tenant: tenant, Only: billing.Only{Day: f.Day, Route: f.Route, Credential: f.Credential}, Limit: limit}
}

// LineParams picks a page of the records behind a line.
type LineParams struct {
	LineFilter
	Limit int    `query:"limit" default:"100" minimum:"1" maximum:"10000"`
	After string `query:"after" doc:"The next of the page before. A later page has only records."`
}

type tenantLineRequest struct {
	ObjectID
	LineParams
}

type tenantLineFileRequest struct {
	ObjectID
	LineFilter
}

type spendRequest struct {
	ObjectID
	Period string `path:"period" doc:"The tenant's period that starts in a month such as 2026-11, or the date of a second one."`
	By     string `query:"by" default:"day" maxLength:"300" doc:"day, key, route or dimension.NAME."`
	Limit  int    `query:"limit" default:"1000" minimum:"1" maximum:"100000" doc:"The most rows, unless they are days. The rest are summed in others."`
}

// MaxSpendRows is the most rows of spend, as its request declares it.
const MaxSpendRows = 100_000

// SpendReport is where a tenant's money for a period went, in each currency.
type SpendReport struct {
	Tenant     string          `json:"tenant"`
	Period     billing.Period  `json:"period"`
	By         string          `json:"by"`
	Currencies []billing.Spend `json:"currencies"`
}

// Turn waits until a download may read its next page, and returns the context to do that in.
type Turn func(context.Context) (_ context.Context, done func(), _ error)

type turnKey struct{}

// WithTurns has a download take a turn for each page, so that a listener's deadline is for a page and not for the file.
func WithTurns(ctx context.Context, turn Turn) context.Context {
	return context.WithValue(ctx, turnKey{}, turn)
}

// InTurn reads one page of a download.
func InTurn(ctx context.Context, read func(context.Context) error) error {
	if turn, ok := ctx.Value(turnKey{}).(Turn); ok {
		var done func()
		var err error
		if ctx, done, err = turn(ctx); err != nil {
			return err
		}
		defer done()
	}
	return read(ctx)
}

// lineHandlers serves what is behind the lines of invoices and estimates.
type lineHandlers struct {
	ledger  *billing.Ledger
	tenants tenantDirectory
	logger  *slog.Logger
	maxRows int
}

func mountLines(r *router, b *Backend) {
	h := lineHandlers{b.Ledger, tenantsOf(b), b.Logger, r.maxRows}
	file := func(op huma.Operation) huma.Operation {
		op.Responses = map[string]*huma.Response{"200": {
			Description: "Every record, newest first. If reading fails part way, the last row starts with " + export.Incomplete + " and the connection is broken off.",
			Content:     map[string]*huma.MediaType{"text/csv": {Schema: &huma.Schema{Type: huma.TypeString}}},
		}}
		return op
	}
	handle(r, operation("GET /lines/{line}", "Show the usage behind an invoice's line", tokens.RoleFinance),
		func(ctx context.Context, in *LineParams) (billing.Explanation, error) { return h.explain(ctx, "", in) })
	register(r, file(operation("GET /lines/{line}/records", "Download every record behind an invoice's line", tokens.RoleFinance)),
		func(ctx context.Context, in *LineFilter) (*huma.StreamResponse, error) {
			return h.download(ctx, "", in)
		})
	handle(r, objectOperation("GET /tenants/{id}/lines/{line}", "Show the usage behind a line of a tenant's invoice or estimate", tokens.RoleFinance, tokens.RoleTenant),
		func(ctx context.Context, in *tenantLineRequest) (billing.Explanation, error) {
			return h.explain(ctx, in.id, &in.LineParams)
		})
	register(r, file(objectOperation("GET /tenants/{id}/lines/{line}/records", "Download every record behind a line of a tenant's invoice or estimate", tokens.RoleFinance, tokens.RoleTenant)),
		func(ctx context.Context, in *tenantLineFileRequest) (*huma.StreamResponse, error) {
			return h.download(ctx, in.id, &in.LineFilter)
		})
	handle(r, objectOperation("GET /tenants/{id}/spend/{period}", "Divide a tenant's invoice or estimate by day, key, route or dimension", tokens.RoleFinance, tokens.RoleTenant), h.spend)
}

func (h lineHandlers) explain(ctx context.Context, tenant string, in *LineParams) (billing.Explanation, error) {
	q := in.query(tenant, min(in.Limit, h.maxRows))
	q.After = in.After
	e, err := h.ledger.Explain(ctx, q)
	callerOf(ctx).redact(e.HistoryPage)
	return e, err
}

var unsafeInFileName = regexp.MustCompile(`[^\w.-]+`)

// download reads its first page before it answers, so that most failures get their own status.
func (h lineHandlers) download(ctx context.Context, tenant string, in *LineFilter) (*huma.StreamResponse, error) {
	var e billing.Explanation
	err := InTurn(ctx, func(ctx context.Context) (err error) {
		e, err = h.ledger.Explain(ctx, in.query(tenant, MaxHistory))
		return err
	})
	return &huma.StreamResponse{Body: func(response huma.Context) {
		response.SetHeader("Content-Type", "text/csv; charset=utf-8")
		response.SetHeader("X-Content-Type-Options", "nosniff")
		response.SetHeader("Content-Disposition", `attachment; filename="`+unsafeInFileName.ReplaceAllString(e.Tenant+"-"+in.Line, "_")+`.csv"`)
		w := response.BodyWriter()
		err := export.WriteRecords(w, &e, func() error {
			err := InTurn(ctx, func(ctx context.Context) error { return h.ledger.NextRecords(ctx, &e, MaxHistory) })
			if err != nil && response.Context().Err() == nil {
				h.logger.Error("a line's download was cut short", "line", in.Line, "error", err)
			}
			return err
		})
		if err != nil {
			if flusher, ok := w.(http.Flusher); ok {
				flusher.Flush() // the row that says so must get out
			}
			panic(http.ErrAbortHandler) // a short file must not look whole
		}
	}}, err
}

func (h lineHandlers) spend(ctx context.Context, in *spendRequest) (SpendReport, error) {
	period, err := billing.ParsePeriod(in.Period)
	if err == nil {
		err = checkBilledTenant(ctx, h.ledger, h.tenants, in.id)
	}
	if err != nil {
		return SpendReport{}, err
	}
	spends, err := h.ledger.Spend(ctx, billing.SpendQuery{Tenant: in.id, Period: period, By: books.Cut(in.By), Limit: in.Limit})
	return SpendReport{in.id, period, in.By, spends}, err
}
