package api

import (
	"cmp"
	"context"
	"database/sql"
	"log/slog"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// maxHolders is how many counts are listed under one limit.
const maxHolders = 1000

// Gate asks whatever enforces the limits.
type Gate struct {
	Source LimitSource
	// Left returns the room in each of a tenant's counters, or [leaseserver.Unknown]. Money is in ticks.
	Left func(ctx context.Context, counters []rules.Counter, st *rules.Standing, now time.Time) ([]int64, error)
}

// LimitSource is who has said what is left of limits.
type LimitSource string

// The sources.
const (
	FromGateway    LimitSource = "gateway"
	FromAllocators LimitSource = "allocators"
	FromRecords    LimitSource = "records"
)

// TenantLimits is every enforced limit that a tenant's requests can meet.
type TenantLimits struct {
	Tenant    string       `json:"tenant"`
	Plan      string       `json:"plan"`
	Tier      schemas.Tier `json:"tier"`
	Timezone  string       `json:"timezone"`
	Active    bool         `json:"active" doc:"False before the tenant starts, and after it ends."`
	Suspended bool         `json:"suspended"`
	Caps
	Enforcing bool          `json:"enforcing" doc:"False while enforcement is off. Limits then count, and refuse nothing."`
	Source    LimitSource   `json:"source" enum:"gateway,allocators,records" doc:"Who said what is left. The records answer only when no gateway is running, and may have usage that none has counted."`
	Partial   bool          `json:"partial,omitempty" doc:"Some credentials or counts are left out, since there are too many."`
	Limits    []TenantLimit `json:"limits"`
}

// TenantLimit is one limit. The figures of a spend limit and of a balance are money. Those that could not be had are left out.
type TenantLimit struct {
	Scope schemas.Scope `json:"scope" enum:"credential,application,tenant"`
	rules.Limit
	Origin  rules.Origin `json:"origin" enum:"plan,override,own_cap,balance,route,rule"`
	Service string       `json:"service,omitempty" doc:"The only one that it counts."`
	API     string       `json:"api,omitempty" doc:"The only route that it counts."`
	Shared  bool         `json:"shared,omitempty" doc:"Other tenants spend it too. A tenant's token then gets no figures, only exhausted."`
	From    time.Time    `json:"from,omitzero"`
	Resets  time.Time    `json:"resets,omitzero" doc:"When a ceiling's period ends."`

	Exhausted  bool              `json:"exhausted,omitempty" doc:"Nothing is left of it, or of one of its holders' counts."`
	Used       *schemas.Quantity `json:"used,omitempty" doc:"Of a limit with one count. It includes unrecorded, and what requests in flight have reserved."`
	Unrecorded schemas.Quantity  `json:"unrecorded,omitzero" doc:"What gateways may have served whose records were lost. It is not billed."`
	Remaining  *schemas.Quantity `json:"remaining,omitempty" doc:"As in the RateLimit header, which gives a rate no more than its quota, whatever its burst."`
	Full       time.Time         `json:"full,omitzero" doc:"When a rate will have refilled, if nothing more is asked of it."`
	Holders    []Holder          `json:"holders,omitempty" doc:"Of a limit with a count for each application, credential or route: the 1,000 with least left."`
}

// IsMoney reports whether the limit's figures are in the tenant's currency.
func (l *TenantLimit) IsMoney() bool { return l.Spend != "" || l.Origin == rules.FromBalance }

// Holder is one of a limit's counts.
type Holder struct {
	Application string           `json:"application"`
	Credential  string           `json:"credential,omitempty" doc:"The keys that share its limits count with it."`
	Service     string           `json:"service,omitempty"`
	API         string           `json:"api,omitempty"`
	Used        schemas.Quantity `json:"used"`
	Unrecorded  schemas.Quantity `json:"unrecorded,omitzero"`
	Remaining   schemas.Quantity `json:"remaining"`
	Full        time.Time        `json:"full,omitzero"`
}

// limitHandlers serves a tenant's limits.
type limitHandlers struct {
	tenants   tenantDirectory
	gate      *Gate
	warehouse *books.Warehouse
	ledger    *billing.Ledger
	control   *sql.DB
	logger    *slog.Logger
}

func limitHandlersOf(b *Backend) limitHandlers {
	return limitHandlers{tenantsOf(b), b.Gate, b.Warehouse, b.Ledger, b.Control, b.Logger}
}

func mountLimits(r *router, b *Backend) {
	h := limitHandlersOf(b)
	handle(r, objectOperation("GET /tenants/{id}/limits", "Show every limit that applies to a tenant, and what is left of each", tokens.RoleFinance, tokens.RoleTenant), h.limits)
}

// count is a counter, and what is known of it.
type count struct {
	rules.Applying
	left, unrecorded int64
}

func (h limitHandlers) limits(ctx context.Context, in *getRequest) (TenantLimits, error) {
	snapshot, err := h.tenants.rules.Snapshot(ctx)
	if err != nil {
		return TenantLimits{}, err
	}
	now := h.tenants.now()
	st, err := standingIn(snapshot, in.id, now)
	if err != nil {
		return TenantLimits{}, err
	}
	tenant, err := h.tenants.configured(ctx, in.id)
	if err != nil {
		return TenantLimits{}, err
	}
	out := TenantLimits{
		Tenant: in.id, Plan: st.Terms.Plan, Tier: st.Terms.Tier, Timezone: st.Zone.String(), Active: st.Active, Suspended: st.Suspended,
		Caps: capsOf(&st, tenant.OwnCap), Enforcing: !snapshot.EnforceOff(), Source: FromRecords, Limits: []TenantLimit{},
	}
	callers, err := h.callers(ctx, snapshot, in.id, &st, now)
	if err != nil {
		return out, err
	}
	applying, all := snapshot.Applying(callers, &st)
	out.Partial = !all || len(callers) >= store.MaxListedCredentials
	var quotas []*rules.Quota
	var counts []*count
	byQuota := map[*rules.Quota][]*count{}
	for _, a := range applying {
		c := &count{Applying: a, left: leaseserver.Unknown}
		if byQuota[a.Quota] == nil {
			quotas = append(quotas, a.Quota)
		}
		byQuota[a.Quota], counts = append(byQuota[a.Quota], c), append(counts, c)
	}
	if h.gate != nil {
		out.Source, err = h.gate.Source, h.askGate(ctx, counts, &st, now)
	}
	for _, q := range quotas {
		if h.gate == nil && err == nil {
			err = h.askRecords(ctx, byQuota[q], &st, now)
		}
		out.Partial = out.Partial || len(byQuota[q]) > maxHolders
		out.Limits = append(out.Limits, describeLimit(byQuota[q], &st, now, callerOf(ctx).role == tokens.RoleTenant))
	}
	slices.SortStableFunc(out.Limits, func(a, b TenantLimit) int { return cmp.Compare(a.rank(), b.rank()) })
	return out, err
}

// rank orders limits as the gateway's headers do.
func (l *TenantLimit) rank() int {
	if late := slices.Index([]rules.Origin{rules.FromBalance, rules.FromRoute, rules.FromRule}, l.Origin); late >= 0 {
		return 3 + late
	}
	return slices.Index([]schemas.Scope{schemas.ScopeCredential, schemas.ScopeApplication, schemas.ScopeTenant}, l.Scope)
}

// callers returns who may call as the tenant. With nobody, it returns one with no names, which still meets the tenant's limits.
func (h limitHandlers) callers(ctx context.Context, snapshot *rules.Snapshot, tenant string, st *rules.Standing, now time.Time) (callers []*rules.Principal, err error) {
	add := func(application, credential string) {
		callers = append(callers, rules.NamedPrincipal(tenant, application, credential))
	}
	credentials, err := h.tenants.rules.Credentials(ctx, tenant)
	for _, c := range credentials {
		if c.Works(st.Zone, now) {
			add(c.Application, c.Name)
		}
	}
	switch identity := snapshot.Settings().Identity; {
	case strings.HasPrefix(tenant, schemas.AnonymousPrefix):
		add(rules.AnonymousName, rules.AnonymousName)
	case snapshot.TenantHeader() != "":
		add(rules.ProxyName, rules.ProxyName)
		fallthrough
	case identity != nil:
		if len(identity.JWT) == 0 {
			break
		}
		// No configuration lists the callers that JWTs name. If the records cannot be read, the tenant's own limits are still shown.
		from, to := st.Bounds(rules.Month, now)
		seen, _ := h.warehouse.Ceilings.Holders(ctx, books.HoldersQuery{
			Range: books.Range{FromUS: from.UnixMicro(), ToUS: to.UnixMicro()}, Tenant: tenant, Each: schemas.ScopeCredential, Meter: schemas.MeterRequests, Limit: maxHolders,
		})
		for _, s := range seen {
			add(s.Application, s.Credential)
		}
	}
	if len(callers) == 0 {
		add("", "")
	}
	return callers, err
}

// askGate leaves the counts unknown if the gate does not answer, since the limits themselves are still true.
func (h limitHandlers) askGate(ctx context.Context, counts []*count, st *rules.Standing, now time.Time) error {
	counters, keys := make([]rules.Counter, len(counts)), make([]allocator.Key, len(counts))
	for i, c := range counts {
		counters[i], keys[i] = c.Counter, enforcer.FleetCount(c.Counter, st, now).Key
	}
	left, err := h.gate.Left(ctx, counters, st, now)
	if err != nil {
		h.logger.Warn("what is left of a tenant's limits could not be read", "error", err)
		return nil
	}
	var unrecorded map[allocator.Key]int64
	if h.gate.Source == FromAllocators {
		unrecorded, err = leaseserver.Unrecorded(ctx, h.control, keys)
	}
	for i, c := range counts {
		c.left, c.unrecorded = left[i], unrecorded[keys[i]]
	}
	return err
}

// askRecords fills in the counts of one ceiling of a plan, an override or a cap, for a data directory that no server is running on.
func (h limitHandlers) askRecords(ctx context.Context, counts []*count, st *rules.Standing, now time.Time) error {
	q, tenant := counts[0].Quota, counts[0].Tenant
	if q.Per == "" || q.IsBalance() || counts[0].Origin == rules.FromRule {
		return nil
	}
	from, to := st.Bounds(q.Per, now)
	holders, err := h.warehouse.Ceilings.Holders(ctx, books.HoldersQuery{
		Range: books.Range{FromUS: from.UnixMicro(), ToUS: to.UnixMicro()}, Tenant: tenant, Each: q.Each(), Meter: cmp.Or(q.Meter, schemas.MeterUnits), Limit: maxHolders,
	})
	used := map[[2]string]uint64{}
	for _, holder := range holders {
		used[[2]string{holder.Application, holder.Credential}] = holder.Used
	}
	if q.IsMonthlySpend() && err == nil {
		var positions []billing.Position
		// The gate's own prices stand for a tenant that the books cannot price.
		if positions, err = h.ledger.Balances.Read(ctx, billing.BalanceQuery{Tenants: []string{tenant}}); len(positions) > 0 && positions[0].Err == nil {
			used[[2]string{}] = price.Ticks(positions[0].Current.Cost[st.Tariff.Currency])
		}
	}
	for _, c := range counts {
		c.left = int64(q.Size - min(used[[2]string{c.Application, c.Credential}], q.Size))
	}
	return err
}

// describeLimit takes all the counts of one quota. toTenant leaves out what other tenants have had a part in.
func describeLimit(counts []*count, st *rules.Standing, now time.Time, toTenant bool) TenantLimit {
	first, q := counts[0], counts[0].Quota
	l := TenantLimit{Scope: q.Each(), Limit: rules.Limit{Name: q.Name, Meter: q.Meter, Per: q.Per}, Origin: first.Origin, Shared: first.Tenant == ""}
	switch size := int64(q.Size); {
	case q.PerUS > 0:
		l.Rate, l.Burst, l.Per = int64(q.Rate), size, rules.Per(rules.Duration(time.Duration(q.PerUS)*time.Microsecond).String())
	case q.IsBalance():
		l.Limit = rules.Limit{Name: q.Name}
	case q.Per == "":
		l.Concurrency = size
	case q.Counts == rules.Money:
		l.Spend, l.Meter = amountOfTicks(q.Size, st.Tariff.Currency), ""
	default:
		l.Ceiling = size
	}
	if l.CeilingSize() > 0 {
		l.From, l.Resets = q.Calendar(st.Calendar).Bounds(q.Per, now)
	}
	if !slices.ContainsFunc(counts, func(c *count) bool { return c.Service != first.Service }) {
		l.Service = first.Service
	}
	if !slices.ContainsFunc(counts, func(c *count) bool { return c.API != first.API }) {
		l.API = first.API
	}
	single := len(counts) == 1 && l.Scope == schemas.ScopeTenant
	counts = slices.DeleteFunc(slices.Clone(counts), func(c *count) bool {
		return c.left < 0 || l.Scope != schemas.ScopeTenant && c.Application+c.Credential == ""
	})
	slices.SortStableFunc(counts, func(a, b *count) int { return cmp.Compare(a.left, b.left) })
	if l.Exhausted = len(counts) > 0 && counts[0].left == 0; l.Shared && toTenant {
		return l
	}
	for _, c := range counts[:min(len(counts), maxHolders)] {
		l.Holders = append(l.Holders, c.holder(now))
	}
	if single && len(l.Holders) == 1 {
		only := l.Holders[0]
		if l.Holders, l.Unrecorded, l.Remaining, l.Full = nil, only.Unrecorded, &only.Remaining, only.Full; !q.IsBalance() {
			l.Used = &only.Used
		}
	}
	return l
}

func (c *count) holder(now time.Time) Holder {
	q, left, figure := c.Quota, uint64(c.left), schemas.Whole
	if q.Counts == rules.Money {
		figure = price.OfTicks
	}
	used := q.Size - min(left, q.Size)
	if per := time.Duration(q.PerUS) * time.Microsecond; per > 0 { // the headers state no more than the rate gives in its whole seconds
		left = min(left, uint64(math.Floor(float64(q.Rate)*float64((per+time.Second-1).Truncate(time.Second))/float64(per)+1e-6)))
	}
	h := Holder{
		Application: c.Application, Credential: c.Credential, Service: c.Service, API: c.API,
		Used: figure(used), Unrecorded: figure(uint64(c.unrecorded)), Remaining: figure(left),
	}
	if q.PerUS > 0 && used > 0 {
		h.Full = now.Add(time.Duration(float64(used)/float64(q.Rate)*float64(q.PerUS)) * time.Microsecond).Add(time.Second).Truncate(time.Second).UTC()
	}
	return h
}
