// Package spending tells those who enforce ceilings what the books say of them. [Records] answers an allocator's
// questions, and decides nothing. The [Adjuster] turns balances and the month's cost into adjustments of the ceilings on money.
package spending

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// longestPeriod is more than any period, whatever its billing day. It bounds what is read of lost streams and of a restored store's gap.
// A balance's older records need neither: its adjustment has their sum, and [Records.Count] reads all of time.
const longestPeriod = 33 * 24 * time.Hour

// Records is a leaseserver.Records.
type Records struct {
	Proof    *proof.Streams
	Intake   *proof.Intake
	Ceilings *books.Ceilings
	Nodes    *nodes.Registry
	Rules    *store.Store
	Now      func() time.Time
}

// Streams lists the gateways' streams that are open, have just ended or lack records, and the watched ones with their heirs.
func (r Records) Streams(ctx context.Context, watched []string) ([]allocator.Stream, error) {
	byID := map[string]allocator.Stream{}
	for named := watched; ; {
		coverage, err := r.Proof.Coverage(ctx, named, r.Now().Add(-longestPeriod).UnixMicro())
		if err != nil {
			return nil, err
		}
		var ended []string
		for _, c := range coverage {
			if _, listed := byID[c.Stream]; !listed {
				byID[c.Stream] = allocator.Stream{ID: c.Stream, ThroughUS: c.ThroughUS, Ended: c.Ended, Lost: c.Lost, Abandoned: c.Abandoned, Faults: c.Faults}
				ended = append(ended, c.Stream)
			}
		}
		// A directory's next process ends the stream that it finds there, so only an ended one has an heir that matters.
		heirs, err := r.Nodes.Heirs(ctx, slices.DeleteFunc(ended, func(id string) bool { return !byID[id].Ended }))
		if err != nil {
			return nil, err
		}
		named = nil
		for id, heir := range heirs {
			stream := byID[id]
			stream.Heir = heir
			if byID[id] = stream; byID[heir].ID == "" {
				named = append(named, heir)
			}
		}
		if len(named) == 0 {
			return slices.Collect(maps.Values(byID)), nil
		}
	}
}

// Count answers with one query for all the tenants whose periods start together, and one for each ceiling that tenants share.
func (r Records) Count(ctx context.Context, questions []allocator.Question) ([]int64, error) {
	type batch struct {
		fromUS int64
		shared schemas.Selector // of a ceiling with no tenant
		tenant bool
	}
	batches := map[batch][]int{}
	for i, q := range questions {
		b := batch{fromUS: q.FromUS, tenant: q.Tenant != ""}
		if !b.tenant {
			b.shared = q.Selector
		}
		batches[b] = append(batches[b], i)
	}
	totals := make([]int64, len(questions))
	for b, asked := range batches {
		query, byTenant := books.SpendingQuery{Range: books.Range{FromUS: b.fromUS}, Of: b.shared}, map[string][]int{}
		for _, i := range asked {
			query.ToUS = max(query.ToUS, min(questions[i].ToUS, schemas.MaxTimeUS))
			byTenant[questions[i].Tenant] = append(byTenant[questions[i].Tenant], i)
		}
		if b.tenant {
			query.Tenants = slices.Collect(maps.Keys(byTenant))
		}
		if query.ToUS <= query.FromUS {
			continue
		}
		err := r.Ceilings.Spending(ctx, query, func(s books.Spending) {
			if b.tenant {
				asked = byTenant[s.Tenant]
			}
			for _, i := range asked {
				if questions[i].Selects(s.Selector) {
					totals[i] = add(totals[i], &s, questions[i].Meter)
				}
			}
		})
		if err != nil {
			return nil, err
		}
	}
	return totals, nil
}

// Charges goes by today's configuration, with each tenant on the plan that it had at the time.
func (r Records) Charges(ctx context.Context, shard allocator.ShardID, streams []string, fromUS, toUS int64) ([]allocator.Charge, error) {
	if fromUS = max(fromUS, r.Now().Add(-longestPeriod).UnixMicro()); fromUS >= toUS {
		return nil, nil
	}
	snapshot, err := r.Rules.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	var charges []allocator.Charge
	places := map[allocator.Key]int{}
	query := books.SpendingQuery{Range: books.Range{FromUS: fromUS, ToUS: toUS}, Streams: streams, ByQuarter: true}
	err = r.Ceilings.Spending(ctx, query, func(s books.Spending) {
		record := schemas.Record{
			TimeUS: s.QuarterUS, Tenant: s.Tenant, Application: s.Application, Credential: s.Credential, Service: s.Service, API: s.API, Meters: s.Totals.AllMeters(),
		}
		for _, c := range enforcer.CeilingsOf(snapshot, &record) {
			if c.Shard() != shard {
				continue
			}
			place, seen := places[c.Key]
			if !seen {
				place, places[c.Key], charges = len(charges), len(charges), append(charges, c)
			}
			charges[place].Amount = add(charges[place].Amount, &s, c.Subject.Meter)
		}
	})
	return charges, err
}

// Rediscover marks a time's quarter hours as changed. Queries read only those that the control store
// lists, and only the rollups of those that it takes to be unchanged.
func (r Records) Rediscover(ctx context.Context, fromUS, toUS int64) error {
	var quartersUS []int64
	for startUS := schemas.QuarterOf(max(fromUS, r.Now().Add(-longestPeriod).UnixMicro())); startUS < toUS; startUS += schemas.QuarterUS {
		quartersUS = append(quartersUS, startUS)
	}
	defer r.Intake.Begin()()
	_, err := r.Intake.Commit(ctx, nil, quartersUS)
	return err
}

// add adds what s took of a limit on a meter. The sum stops beyond any limit.
func add(total int64, s *books.Spending, meter string) int64 {
	const most = 2 * price.MaxTicks
	return min(total+int64(min(s.Totals.Taken(meter), most)), most)
}
