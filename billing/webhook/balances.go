package webhook

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// topUpArrives is how long gateways may take to learn of a top-up. A refusal in that time may be by the balance before it.
const topUpArrives = time.Second

// Balance is a tenant's balance, as the books have just given it.
type Balance struct {
	*billing.Balance
	Tenant, Plan string
	Prepaid      bool
	// RefusedUS is when it last refused a request, or 0 if it has not of late.
	RefusedUS int64
}

// MonthlySpend is a tenant's monthly spend limit, and what its usage has cost by the books.
type MonthlySpend struct {
	Tenant, Plan, Currency string
	Quota                  *rules.Quota
	Period                 books.Range
	SpentTicks             uint64
	// RefusedSnapshot is the latest under which the limit has refused a request, or 0 if it has not of late.
	RefusedSnapshot uint64
}

// NoteMoney adds an event for each threshold that a balance has crossed since its last top-up, or a spend limit
// in its period, unless that has been done. It writes nothing if there is no news. Give it some hundreds at most.
func (o *Outbox) NoteMoney(ctx context.Context, config *store.Store, balances []Balance, limits []MonthlySpend) error {
	if enabled, err := isEnabled(ctx, o.db); !enabled {
		return err
	}
	if err := o.noteBalances(ctx, balances); err != nil {
		return fmt.Errorf("watching balances: %w", err)
	}
	if err := o.noteSpend(ctx, config, limits); err != nil {
		return fmt.Errorf("watching spend limits: %w", err)
	}
	return nil
}

// balanceMark is a row of webhook_balances.
type balanceMark struct {
	tenant, currency        string
	grantSeq, full, percent int64
}

func (m *balanceMark) fields() []any {
	return []any{&m.tenant, &m.currency, &m.grantSeq, &m.full, &m.percent}
}

type balanceData struct {
	Tenant    string `json:"tenant"`
	Plan      string `json:"plan"`
	Prepaid   bool   `json:"prepaid"`
	Currency  string `json:"currency"`
	Available string `json:"available"`
	Full      string `json:"full"`
	Grant     string `json:"grant,omitempty"`
	Percent   int64  `json:"percent"`
}

func (o *Outbox) noteBalances(ctx context.Context, balances []Balance) error {
	if len(balances) == 0 {
		return nil
	}
	var tenants []string
	for _, b := range balances {
		tenants = append(tenants, b.Tenant)
	}
	var where sqlrows.Where
	sqlrows.In(&where, "tenant", tenants)
	stored, err := sqlrows.Collect(ctx, o.db, (*balanceMark).fields, `SELECT tenant, currency, grant_seq, full_ticks, percent FROM webhook_balances WHERE `+where.SQL(), where.Args...)
	if err != nil {
		return err
	}
	marks := map[[2]string]balanceMark{}
	for _, m := range stored {
		marks[[2]string{m.tenant, m.currency}] = m
	}
	var rows [][]any
	var events []event
	for _, b := range balances {
		was := marks[[2]string{b.Tenant, b.Currency}]
		if m, crossed := b.cross(was, o.now()); m != was {
			rows, events = append(rows, []any{b.Tenant, b.Currency, m.grantSeq, m.full, m.percent}), append(events, crossed...)
		}
	}
	if len(rows) == 0 {
		return nil
	}
	return sqlrows.Transact(ctx, o.db, nil, func(tx *sql.Tx) error {
		err := sqlrows.NewInserter(tx, `webhook_balances (tenant, currency, grant_seq, full_ticks, percent)`, `
			ON CONFLICT (tenant, currency) DO UPDATE SET grant_seq = excluded.grant_seq, full_ticks = excluded.full_ticks, percent = excluded.percent
			WHERE (excluded.grant_seq, excluded.percent) > (webhook_balances.grant_seq, webhook_balances.percent)`).Insert(ctx, rows)
		if err != nil || len(events) == 0 {
			return err
		}
		return addEvents(ctx, tx, events)
	})
}

// cross returns the balance's new mark, and the events on the way from its last.
func (b *Balance) cross(m balanceMark, now time.Time) (_ balanceMark, events []event) {
	var last billing.Grant
	for _, g := range b.Grants {
		if g.EndUS() > g.AddedAt.UnixMicro() || !g.RevokedAt.IsZero() { // one that had expired when it was added is no top-up
			last = g.Grant
		}
	}
	available := b.AvailableTicks()
	if last.Seq < m.grantSeq { // another process has seen a later top-up
		return m, nil
	} else if last.Seq > m.grantSeq {
		m.grantSeq, m.full, m.percent = last.Seq, max(available, int64(price.Ticks(last.Amount))), 0
	}
	low := m.full > 0 && available <= m.full/5
	sinceTopUp := time.UnixMicro(b.RefusedUS).Sub(last.AddedAt)
	refusing := b.RefusedUS > 0 && (sinceTopUp > topUpArrives || low && sinceTopUp > 0)
	note := func(kind string, percent int64) {
		data := balanceData{
			b.Tenant, b.Plan, b.Prepaid, b.Currency, b.Available().Format(b.Currency), price.FormatExact(price.OfTicks(uint64(m.full)), b.Currency), last.ID, percent,
		}
		m.percent, events = percent, append(events, newEvent(kind, b.Tenant, instant(now.UnixMicro()), data, b.Tenant, b.Currency, last.ID, strconv.FormatInt(last.Seq, 10)))
	}
	if low && m.percent < 80 {
		note(balanceLow, 80)
	}
	if (refusing || available < 0 || available == 0 && m.full > 0) && m.percent < 100 {
		note(balanceExhausted, 100)
	}
	return m, events
}

func (o *Outbox) noteSpend(ctx context.Context, config *store.Store, limits []MonthlySpend) (err error) {
	var events []event
	for _, l := range limits {
		reached := l.SpentTicks >= l.Quota.Size
		if !reached && l.RefusedSnapshot > 0 {
			if reached, err = unchangedSince(ctx, config, l.RefusedSnapshot, l.Tenant, l.Plan); err != nil {
				return err
			}
		}
		data := ceiling{l.Quota, l.Plan, l.Currency}.data(holder{Tenant: l.Tenant}, l.Period, l.SpentTicks)
		events = append(events, data.events(l.SpentTicks, l.Quota.Size, reached, o.now())...)
	}
	if len(events) == 0 {
		return nil
	}
	ids := make([]string, len(events))
	for i, e := range events {
		ids[i] = e.id
	}
	var where sqlrows.Where
	sqlrows.In(&where, "id", ids)
	known, err := sqlrows.Collect(ctx, o.db, sqlrows.One[string], `SELECT id FROM webhook_events WHERE `+where.SQL(), where.Args...)
	if err != nil {
		return err
	}
	return o.addAll(ctx, slices.DeleteFunc(events, func(e event) bool { return slices.Contains(known, e.id) }))
}
