package overview

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/spending"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// nearShare of a limit is where a tenant is near it, as it is for webhooks.
	nearShare = 0.8
	// The records only pick whose limits to read. They trail the gateways' counts, so screenShare leaves room.
	screenShare = 0.5
	// listedTenants bounds each list, and how many tenants' limits are read.
	listedTenants = 100
	runsOutSoon   = 7 * 24 * time.Hour
	longestPeriod = 33 * 24 * time.Hour
	tenantsAtOnce = 500
)

// NearLimit is the ceiling or spend limit of which a tenant has used the largest share.
type NearLimit struct {
	NamedTenant
	Limit       rules.Limit      `json:"limit"`
	Currency    string           `json:"currency,omitempty" doc:"Of a spend limit."`
	Application string           `json:"application,omitempty" doc:"Set if each has its own count."`
	Credential  string           `json:"credential,omitempty"`
	Remaining   schemas.Quantity `json:"remaining"`
	Share       float64          `json:"share" doc:"How much of it is used, from 0 to 1."`
	Resets      time.Time        `json:"resets"`
}

// NearLimitOf works out the share from what is left. currency is that of the tenant's price.
func NearLimitOf(l rules.Limit, currency, application, credential string, remaining schemas.Quantity, resets time.Time) NearLimit {
	near, size := NearLimit{Limit: l, Application: application, Credential: credential, Remaining: remaining, Resets: resets}, float64(l.Ceiling)
	if l.Spend != "" {
		near.Currency, size = currency, roughly(string(l.Spend))
	}
	if near.Share = 1; size > 0 {
		near.Share = (size - roughly(remaining.String())) / size
	}
	return near
}

// LimitReader returns one tenant's ceilings and spend limits, as its own page of limits has them. It need not name the tenant.
type LimitReader func(ctx context.Context, tenant string) ([]NearLimit, error)

// NearLimits is the tenants that have used 80% of a limit, the nearest first.
type NearLimits struct {
	Tenants []NearLimit `json:"tenants"`
	More    bool        `json:"more,omitempty" doc:"Only the 100 that are nearest by their records were looked at, and others may be near too."`
}

// LowBalance is a balance that is below 0 or, on a prepaid plan, is empty or will be within a week.
type LowBalance struct {
	NamedTenant
	State     string    `json:"state" enum:"below_zero,empty,low"`
	Currency  string    `json:"currency"`
	Available string    `json:"available"`
	RunsOut   time.Time `json:"runs_out,omitzero"`
}

// LowBalances has the worst first.
type LowBalances struct {
	Tenants  []LowBalance `json:"tenants" doc:"At most 100."`
	Total    int          `json:"total"`
	Unpriced []string     `json:"unpriced,omitempty" doc:"Why some tenants' balances are not known."`
}

// Attention is who is being refused for want of a limit or a balance, or soon will be.
type Attention struct {
	Limits   NearLimits  `json:"limits"`
	Balances LowBalances `json:"balances"`
	Freshness
}

// Attention screens all tenants by their records, and gives the figures of limitsOf for those that may be near a limit.
func (r *Reader) Attention(ctx context.Context, limitsOf LimitReader, quick bool) (Attention, error) {
	q, err := r.ask(ctx, quick)
	if err != nil {
		return Attention{}, err
	}
	var limits reading[NearLimits]
	var balances reading[LowBalances]
	sideBySide(func() {
		limits = r.limits.get(ctx, q, "", source{}, func(ctx context.Context) (NearLimits, error) { return r.nearLimits(ctx, q.index, limitsOf) })
	}, func() {
		balances = r.balances.get(ctx, q, "", source{}, func(ctx context.Context) (LowBalances, error) { return r.lowBalances(ctx, q.index) })
	})
	a := Attention{Limits: limits.value, Balances: balances.value}
	a.Limits.Tenants, a.Balances.Tenants = append([]NearLimit{}, a.Limits.Tenants...), append([]LowBalance{}, a.Balances.Tenants...)
	a.add(limits.freshness(PartLimits))
	a.add(balances.freshness(PartBalances))
	return a, ctx.Err()
}

func (r *Reader) nearLimits(ctx context.Context, index *billing.PeriodIndex, limitsOf LimitReader) (near NearLimits, err error) {
	shares, err := r.sharesUsed(ctx)
	if err != nil {
		return near, err
	}
	maps.DeleteFunc(shares, func(_ string, share float64) bool { return share < screenShare })
	tenants := slices.SortedFunc(maps.Keys(shares), func(a, b string) int { return cmp.Or(cmp.Compare(shares[b], shares[a]), cmp.Compare(a, b)) })
	if len(tenants) > listedTenants {
		tenants, near.More = tenants[:listedTenants], shares[tenants[listedTenants]] >= nearShare
	}
	all, err := iter.Mapper[string, []NearLimit]{MaxGoroutines: 4}.MapErr(tenants, func(tenant *string) ([]NearLimit, error) { return limitsOf(ctx, *tenant) })
	for i, limits := range all {
		if len(limits) == 0 {
			continue
		}
		if nearest := slices.MaxFunc(limits, func(a, b NearLimit) int { return cmp.Compare(a.Share, b.Share) }); nearest.Share >= nearShare {
			nearest.NamedTenant = NamedTenant{tenants[i], index.Name(tenants[i])}
			near.Tenants = append(near.Tenants, nearest)
		}
	}
	slices.SortStableFunc(near.Tenants, func(a, b NearLimit) int { return cmp.Compare(b.Share, a.Share) })
	return near, err
}

// sharesUsed returns, by tenant, the largest share that its records take of any of its own ceilings. It leaves out anonymous callers.
func (r *Reader) sharesUsed(ctx context.Context) (map[string]float64, error) {
	snapshot, err := r.config.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	now := r.now()
	callers, err := r.recentCallers(ctx, now)
	if err != nil {
		return nil, err
	}
	var questions []allocator.Question
	var sizes []uint64
	for tenant, principals := range callers {
		st := snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), now.UnixMicro())
		if !st.Active {
			continue
		}
		applying, _ := snapshot.Applying(principals, &st)
		for _, a := range applying {
			if q := a.Quota; q.Per != "" && !q.IsBalance() && a.Tenant != "" {
				from, to := q.Calendar(st.Calendar).Bounds(q.Per, now)
				question := allocator.Question{Subject: allocator.Subject{Selector: a.Selector, Meter: q.Meter}, FromUS: from.UnixMicro(), ToUS: to.UnixMicro()}
				questions, sizes = append(questions, question), append(sizes, q.Size)
			}
		}
	}
	used, err := spending.Records{Ceilings: r.ceilings}.Count(ctx, questions)
	if err != nil {
		return nil, err
	}
	shares := map[string]float64{}
	for i, q := range questions {
		shares[q.Tenant] = max(shares[q.Tenant], float64(used[i])/float64(max(sizes[i], 1)))
	}
	return shares, r.addMonthlySpend(ctx, snapshot, shares)
}

// recentCallers returns, by tenant, who has been served in the time that any running period can cover.
func (r *Reader) recentCallers(ctx context.Context, now time.Time) (map[string][]*rules.Principal, error) {
	callers, seen := map[string][]*rules.Principal{}, map[[3]string]bool{}
	recent := books.Range{FromUS: now.Add(-longestPeriod).UnixMicro(), ToUS: now.UnixMicro() + 1}.Quarters()
	return callers, r.ceilings.Spending(ctx, books.SpendingQuery{Range: recent}, func(s books.Spending) {
		if who := [3]string{s.Tenant, s.Application, s.Credential}; !seen[who] && !strings.HasPrefix(s.Tenant, schemas.AnonymousPrefix) {
			seen[who], callers[s.Tenant] = true, append(callers[s.Tenant], rules.NamedPrincipal(s.Tenant, s.Application, s.Credential))
		}
	})
}

// addMonthlySpend goes by what the books say that the month has cost, since events count toward that too.
func (r *Reader) addMonthlySpend(ctx context.Context, snapshot *rules.Snapshot, shares map[string]float64) error {
	tenants, err := r.allTenants(ctx)
	if err != nil {
		return err
	}
	type limit struct {
		ticks    uint64
		currency string
	}
	limits := map[string]limit{}
	for i := range tenants {
		st := snapshot.Standing(rules.NamedPrincipal(tenants[i].Tenant, "", ""), r.now().UnixMicro())
		if !st.Active || st.Tariff == nil {
			continue
		}
		for _, q := range st.Quotas() {
			if q.IsMonthlySpend() {
				limits[tenants[i].Tenant] = limit{q.Size, st.Tariff.Currency}
			}
		}
	}
	for some := range slices.Chunk(slices.Sorted(maps.Keys(limits)), tenantsAtOnce) {
		positions, err := r.ledger.Balances.Read(ctx, billing.BalanceQuery{Tenants: some})
		if err != nil {
			return err
		}
		for _, p := range positions {
			if l := limits[p.Tenant]; p.Err == nil {
				shares[p.Tenant] = max(shares[p.Tenant], float64(price.Ticks(p.Current.Cost[l.currency]))/float64(max(l.ticks, 1)))
			}
		}
	}
	return nil
}

func (r *Reader) lowBalances(ctx context.Context, index *billing.PeriodIndex) (low LowBalances, err error) {
	for after := ""; ; {
		page, err := r.ledger.Balances.List(ctx, after, tenantsAtOnce)
		if err != nil {
			return low, err
		}
		for i := range page.Balances {
			if b := &page.Balances[i]; r.stateOf(b) != "" {
				low.Tenants = append(low.Tenants, LowBalance{NamedTenant{b.Tenant, index.Name(b.Tenant)}, r.stateOf(b), b.Currency, b.Available, b.RunsOut})
			}
		}
		low.Unpriced = append(low.Unpriced, page.Unpriced...)
		if after = page.Next; after == "" {
			break
		}
	}
	// The states' names are in order of urgency.
	slices.SortStableFunc(low.Tenants, func(a, b LowBalance) int {
		return cmp.Or(cmp.Compare(a.State, b.State), a.RunsOut.Compare(b.RunsOut), cmp.Compare(a.Currency, b.Currency), cmp.Compare(roughly(a.Available), roughly(b.Available)))
	})
	low.Total, low.Tenants = len(low.Tenants), low.Tenants[:min(len(low.Tenants), listedTenants)]
	return low, nil
}

// stateOf returns "" for a balance that needs no attention.
func (r *Reader) stateOf(b *billing.BalanceSummary) string {
	switch available := roughly(b.Available); {
	case available < 0:
		return "below_zero"
	case b.Prepaid && available == 0:
		return "empty"
	case b.Prepaid && !b.RunsOut.IsZero() && b.RunsOut.Sub(r.now()) < runsOutSoon:
		return "low"
	}
	return ""
}

// roughly is good for comparing amounts, and not for adding them.
func roughly(amount string) float64 {
	f, _ := strconv.ParseFloat(amount, 64) // the ledger formatted it
	return f
}
