package spending

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
)

// readBooksFor is how long a top-up waits for the warehouse.
const readBooksFor = 2 * time.Second

// GrantsChanged stores a tenant's adjustments after a grant was added or taken back, and is for [billing.Balances.Changed].
// A new grant counts even if it returns an error because the warehouse did not answer.
func (a *Adjuster) GrantsChanged(ctx context.Context, tenant string) error {
	defer a.lone.Load().await(ctx)
	if err := a.addGrants(ctx, tenant); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, readBooksFor)
	defer cancel()
	for {
		_, stale, err := a.adjust(ctx, []string{tenant})
		if err != nil {
			return fmt.Errorf("gateways have any new grant, but not the exact balance: %w", err)
		} else if len(stale) == 0 {
			return nil
		}
	}
}

// addGrants adds to a tenant's stored balances the grants that they lack. It does not need the warehouse.
func (a *Adjuster) addGrants(ctx context.Context, tenant string) error {
	for {
		since, err := a.Table.Version(ctx)
		if err != nil {
			return err
		}
		grants, err := a.Balances.Grants(ctx, tenant)
		if err != nil {
			return err
		}
		snapshot, err := a.Rules.Snapshot(ctx)
		if err != nil {
			return err
		}
		now, byKey := a.Now(), map[allocator.Key][]billing.Grant{}
		var keys []allocator.Key
		for _, g := range grants {
			key := balanceAdjustment(tenant, g.Currency, now.UnixMicro()).Key
			if byKey[key] = append(byKey[key], g); len(byKey[key]) == 1 {
				keys = append(keys, key)
			}
		}
		stored, err := a.Table.Get(ctx, keys)
		if err != nil {
			return err
		}
		var margin int64
		if t := snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), now.UnixMicro()).Tariff; t != nil {
			margin = price.WidestMargin(t.Rates)
		}
		var changed []allocator.Adjustment
		for _, key := range keys {
			old, isStored := stored[key]
			if !isStored {
				old = balanceAdjustment(tenant, byKey[key][0].Currency, now.UnixMicro())
			}
			if raised := withGrants(old, byKey[key], margin, now.UnixMicro()); raised.Limit.Size > old.Limit.Size {
				changed = append(changed, raised)
			}
		}
		if stale, err := a.Table.Put(ctx, since, changed, now); err != nil || len(stale) == 0 {
			return err
		}
	}
}

// withGrants raises a balance's adjustment by those of all its grants that it does not have, each until it ends.
// Without the books the margin is unknown, so the widest is kept back. The standby waits for the books too.
func withGrants(old allocator.Adjustment, grants []billing.Grant, margin, nowUS int64) allocator.Adjustment {
	var granted int64
	var added []billing.Grant
	times := []int64{nowUS}
	for _, g := range grants {
		if granted += int64(price.Ticks(g.Amount)); granted > grantedIn(&old) && g.RevokedAt.IsZero() {
			added, times = append(added, g), append(times, g.EndUS())
		}
	}
	for _, later := range old.Later {
		times = append(times, later.FromUS)
	}
	times = slices.DeleteFunc(times, func(us int64) bool { return us < nowUS || us == math.MaxInt64 })
	slices.SortFunc(times, cmp.Compare)
	a := old
	a.Later = nil
	for _, atUS := range slices.Compact(times) {
		var live int64
		for _, g := range added {
			if g.EndUS() > atUS {
				live += int64(price.Ticks(g.Amount))
			}
		}
		if extra := old.ExtraAt(atUS) + max(live-margin, 0); atUS == nowUS {
			a.Extra = extra
		} else {
			a.Later = append(a.Later, allocator.LaterExtra{FromUS: atUS, Extra: extra})
		}
	}
	// An allocator that misses the next figure must still hold back the standby that gateways get with it.
	a.Limit = allocator.BalanceLimit(granted, a.Extra-a.Counted+margin)
	return a
}
