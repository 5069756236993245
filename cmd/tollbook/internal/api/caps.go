package api

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
)

// maxCapChanges is how often a tenant may change its cap in an hour. Each change is a snapshot that every gateway loads.
const maxCapChanges = 20

// Caps is the two limits that a tenant's month may have on money. The lower one holds.
type Caps struct {
	Currency string        `json:"currency,omitempty" doc:"That of the tenant's price. Without a price there is none, and no spend limit applies."`
	PlanCap  price.Decimal `json:"plan_cap,omitempty" doc:"The monthly spend limit of its plan or override."`
	OwnCap   price.Decimal `json:"own_cap,omitempty" doc:"The monthly spend limit that it has set itself."`
}

func capsOf(st *rules.Standing, own price.Decimal) Caps {
	c := Caps{OwnCap: own}
	if st.Tariff != nil {
		c.Currency = st.Tariff.Currency
	}
	if q := st.PlanCap(); q != nil {
		c.PlanCap = amountOfTicks(q.Size, c.Currency)
	}
	return c
}

func amountOfTicks(ticks uint64, currency string) price.Decimal {
	return price.Decimal(price.FormatExact(price.OfTicks(ticks), currency))
}

// CapRequest sets a tenant's own cap.
type CapRequest struct {
	Spend string `json:"spend" maxLength:"64" example:"100.00" doc:"The most that a period's usage may cost, in the currency of the tenant's price."`
}

// CapReceipt is a tenant's caps after a change.
type CapReceipt struct {
	Tenant string `json:"tenant"`
	Caps
	Snapshot string `json:"snapshot" example:"v812"`
}

type removeCapRequest struct {
	ObjectID
	ReasonParam
}

type setCapRequest struct {
	ObjectID
	ReasonParam
	Body CapRequest
}

// capHandlers changes the spend limit that a tenant sets itself.
type capHandlers struct {
	tenants tenantDirectory
	config  configuration
}

func mountCaps(r *router, b *Backend) {
	h := capHandlers{tenantsOf(b), configOf(b)}
	handle(r, objectOperation("PUT /tenants/{id}/cap", "Set a tenant's own monthly spend limit", tokens.RoleFinance, tokens.RoleTenant), h.set)
	handle(r, objectOperation("DELETE /tenants/{id}/cap", "Remove a tenant's own monthly spend limit", tokens.RoleFinance, tokens.RoleTenant), h.remove)
}

func (h capHandlers) set(ctx context.Context, in *setCapRequest) (CapReceipt, error) {
	st, err := h.tenants.standing(ctx, in.id)
	if err != nil {
		return CapReceipt{}, err
	}
	var amount price.Decimal
	err = amount.UnmarshalText([]byte(strings.TrimSpace(in.Body.Spend)))
	caps, ticks := capsOf(&st, ""), price.Ticks(amount.Quantity())
	switch {
	case err != nil, ticks == 0, ticks > price.MaxTicks:
		err = fmt.Errorf("%q cannot be a cap; write an amount above 0 and up to 5000000000, in digits and with a point, such as 1250.00", in.Body.Spend)
	case caps.Currency == "":
		err = fmt.Errorf("the plan %q has no price, so there is no spending to cap", st.Terms.Plan)
	case caps.PlanCap != "" && ticks > st.PlanCap().Size:
		err = fmt.Errorf("the plan allows %s %s a month, and a cap can only lower that", caps.PlanCap, caps.Currency)
	default:
		return h.change(ctx, in.id, &st, amountOfTicks(ticks, caps.Currency), in.ReasonParam)
	}
	return CapReceipt{}, huma.Error422UnprocessableEntity(err.Error())
}

func (h capHandlers) remove(ctx context.Context, in *removeCapRequest) (CapReceipt, error) {
	st, err := h.tenants.standing(ctx, in.id)
	if err != nil {
		return CapReceipt{}, err
	}
	return h.change(ctx, in.id, &st, "", in.ReasonParam)
}

func (h capHandlers) change(ctx context.Context, tenant string, st *rules.Standing, amount price.Decimal, why ReasonParam) (CapReceipt, error) {
	configured, err := h.tenants.configured(ctx, tenant)
	if err != nil {
		return CapReceipt{}, err
	}
	if len(configured.Plan) == 0 {
		return CapReceipt{}, huma.Error422UnprocessableEntity("only a tenant that the configuration lists can have a cap of its own")
	}
	if amount != configured.OwnCap {
		if err := h.checkPace(ctx, tenant); err != nil {
			return CapReceipt{}, err
		}
	}
	result, err := h.config.Rules.EditTenants(ctx, []string{tenant}, h.config.options(ctx, why), func(_ string, t *rules.Tenant) { t.OwnCap = amount })
	return CapReceipt{tenant, capsOf(st, amount), snapshotName(result.Snapshot)}, err
}

// checkPace refuses a tenant that has used up [maxCapChanges]. Operators have no such limit.
func (h capHandlers) checkPace(ctx context.Context, tenant string) error {
	if callerOf(ctx).role != tokens.RoleTenant {
		return nil
	}
	versions, _, err := h.config.Rules.Versions(ctx, store.VersionsQuery{Kind: rules.KindTenant, ID: tenant, Limit: 10 * maxCapChanges})
	changes := 0
	for i := 1; i < len(versions) && h.tenants.now().Sub(versions[i-1].Time) < time.Hour; i++ {
		// Both bodies were validated when they were stored.
		if is, was, _ := rules.DecodeBoth[rules.Tenant](versions[i-1].Object, versions[i].Object); is.OwnCap != was.OwnCap {
			changes++
		}
	}
	if changes >= maxCapChanges {
		return huma.Error409Conflict(fmt.Sprintf("the cap has been changed %d times within an hour, which is the most; try again later", maxCapChanges))
	}
	return err
}
