package api

import (
	"context"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
)

// StatementPeriod narrows a statement to one period.
type StatementPeriod struct {
	Period string `query:"period" doc:"A month such as 2026-11, or the date of a second period in one."`
}

type statementRequest struct {
	StatementPeriod
	Tenant string `query:"tenant" maxLength:"1024"`
}

type tenantStatementRequest struct {
	ObjectID
	StatementPeriod
}

func mountStatements(r *router, b *Backend) {
	read := func(ctx context.Context, in StatementPeriod, tenant string) (s billing.Statement, err error) {
		var period billing.Period
		if in.Period != "" {
			period, err = billing.ParsePeriod(in.Period)
		}
		if err == nil && tenant != "" {
			err = checkBilledTenant(ctx, b.Ledger, tenantsOf(b), tenant)
		}
		if err != nil {
			return s, err
		}
		return b.Ledger.Statement(ctx, period, tenant)
	}
	handle(r, operation("GET /statement", "Sum invoices, credit notes and pending corrections", tokens.RoleFinance),
		func(ctx context.Context, in *statementRequest) (billing.Statement, error) {
			return read(ctx, in.StatementPeriod, in.Tenant)
		})
	handle(r, objectOperation("GET /tenants/{id}/statement", "Sum a tenant's invoices, credit notes and pending corrections", tokens.RoleFinance, tokens.RoleTenant),
		func(ctx context.Context, in *tenantStatementRequest) (billing.Statement, error) {
			return read(ctx, in.StatementPeriod, in.id)
		})
}
