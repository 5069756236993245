package billing

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

// Balances keeps the ledger of grants, and works out from the books what is left of them. It is safe for concurrent use.
type Balances struct {
	// Changed, if set, is called once a tenant's grant has been added or taken back, and on each retry of that. Set it before any use.
	Changed func(ctx context.Context, tenant string) error

	ledger *Ledger

	// mu guards the rest, which only spares work. It also guards the caches within config.
	mu     sync.Mutex
	config *configHistory
	// configNumber is the snapshot that config was read at.
	configNumber uint64
	// closed has tenants' closed periods, summed. It holds while the ledger's last pin is closedPins.
	closed     map[string]map[Period]closedBounds
	closedPins int64
	// costs has, by tenant, the periods that were last read from the warehouse, before they drew.
	costs map[string][]heldPeriod
}

// BalanceQuery asks for some tenants' balances.
type BalanceQuery struct {
	Tenants []string
	// History also fills in each balance's Entries and Causes, for which every closed period's drawing is read.
	History bool
}

// Position is where a tenant stands, by one reading of the books.
type Position struct {
	Tenant string
	// Err says why the tenant's usage cannot be priced. The other fields then mean nothing.
	Err   error
	NowUS int64
	// Balances has one for each currency in which the tenant has had a grant or a prepaid price, in their order.
	Balances []Balance
	// Current is the period that holds now, and Next the terms of the one after.
	Current PeriodUsage
	Next    *Account

	stretches []*Stretch
}

// Balance returns the one in a currency, or nil.
func (p *Position) Balance(currency string) *Balance {
	if i := slices.IndexFunc(p.Balances, func(b Balance) bool { return b.Currency == currency }); i >= 0 {
		return &p.Balances[i]
	}
	return nil
}

// Holders lists, in order, the tenants that have a grant or have been on a prepaid plan.
func (b *Balances) Holders(ctx context.Context) ([]string, error) {
	config, err := b.configNow(ctx)
	if err != nil {
		return nil, err
	}
	return b.ledger.holdersOf(ctx, config)
}

func (b *Balances) configNow(ctx context.Context) (*configHistory, error) {
	snapshot, err := b.ledger.rules.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	config, number := b.config, b.configNumber
	b.mu.Unlock()
	if config != nil && number == snapshot.Number() {
		return config, nil
	}
	if config == nil || number > snapshot.Number() {
		config, err = b.ledger.configHistory(ctx)
	} else {
		config, err = b.ledger.caughtUp(ctx, config, number)
	}
	if err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.config, b.configNumber = config, snapshot.Number()
	return config, nil
}

// Read works out the positions from what has arrived, in the order of tenants. It leaves out names that were never configured.
// It asks the warehouse once for each period that has had records since these tenants were last read.
func (b *Balances) Read(ctx context.Context, q BalanceQuery) ([]Position, error) {
	config, err := b.configNow(ctx)
	if err != nil {
		return nil, err
	}
	tenants := slices.Compact(slices.Sorted(slices.Values(q.Tenants)))
	tenants = slices.DeleteFunc(tenants, func(tenant string) bool { return config.tenants[tenant].latest() == nil })
	if len(tenants) == 0 {
		return nil, nil
	}
	r, err := b.ledger.newHolderReading(ctx, tenants)
	if err != nil {
		return nil, err
	}
	r.newcomerTerms = func(o *unlisted, tenant string) (*Account, error) {
		b.mu.Lock()
		defer b.mu.Unlock()
		return config.newcomerTerms(o, tenant)
	}
	closed, err := b.closedPeriods(ctx, tenants, q.History)
	if err != nil {
		return nil, err
	}
	nowUS := b.ledger.opts.Now().UnixMicro()
	periods := r.periodsThrough(config, periodAt(min(nowUS+widestZoneUS, schemas.MaxTimeUS)).plus(1))
	for _, h := range r.holders {
		b.mu.Lock()
		err := h.enroll(config, periods, closed[h.tenant])
		b.mu.Unlock()
		if err != nil {
			return nil, err
		}
	}
	if err := r.measure(ctx, b.recall); err != nil {
		return nil, err
	}
	positions := make([]Position, len(tenants))
	for i, h := range r.holders {
		b.remember(h)
		positions[i] = h.position(nowUS, q.History)
	}
	return positions, nil
}

func (b *Balances) closedPeriods(ctx context.Context, tenants []string, whole bool) (map[string]map[Period]closedBounds, error) {
	if whole {
		return b.ledger.closedPeriods(ctx, tenants, true)
	}
	var pins int64
	if err := b.ledger.db.QueryRowContext(ctx, `SELECT pins FROM billing_head`).Scan(&pins); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	closed := make(map[string]map[Period]closedBounds, len(tenants))
	b.mu.Lock()
	if b.closed == nil || b.closedPins != pins {
		b.closed, b.closedPins = map[string]map[Period]closedBounds{}, pins
	}
	cache := b.closed
	missing := slices.DeleteFunc(slices.Clone(tenants), func(tenant string) bool {
		closed[tenant] = cache[tenant]
		return closed[tenant] != nil
	})
	b.mu.Unlock()
	read, err := b.ledger.closedPeriods(ctx, missing, false)
	if err != nil {
		return nil, err
	}
	maps.Copy(closed, read)
	b.mu.Lock()
	defer b.mu.Unlock()
	maps.Copy(cache, read)
	return closed, nil
}

// recall gives a period the costs that it had when it was last read, if nothing has changed since.
func (b *Balances) recall(tenant string, p *heldPeriod) bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, last := range b.costs[tenant] {
		if last.period == p.period && last.key == p.key {
			p.periodCosts = last.periodCosts
			return true
		}
	}
	return false
}

func (b *Balances) remember(h *holder) {
	var read []heldPeriod
	for _, p := range h.periods {
		if p.usage.Account != nil {
			read = append(read, heldPeriod{period: p.period, key: p.key, periodCosts: p.periodCosts})
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.costs == nil {
		b.costs = map[string][]heldPeriod{}
	}
	b.costs[h.tenant] = read
}

func (h *holder) position(nowUS int64, history bool) Position {
	p := Position{Tenant: h.tenant, NowUS: nowUS}
	// The next period counts only once it has records, as it may from a clock that runs ahead. Its flat fees are not due before.
	h.periods = slices.DeleteFunc(h.periods, func(held *heldPeriod) bool {
		if held.FromUS <= nowUS || held.account == nil {
			return false
		}
		if p.Next == nil {
			p.Next = held.account
		}
		return held.key.changes == 0
	})
	stretches, err := h.draw()
	currencies := map[string]bool{}
	for _, held := range h.periods {
		if held.account != nil && held.FromUS <= nowUS && nowUS < held.ToUS {
			p.Current = held.usage
		}
	}
	if next := p.Next; next != nil && next.Days != nil && !slices.ContainsFunc(h.periods, func(held *heldPeriod) bool { return held.FromUS <= nowUS && nowUS < held.ToUS }) {
		// The days before a tenant starts are in no period.
		p.Current = (&Account{Tenant: h.tenant, Period: next.Period, Timezone: next.Timezone, From: instant(nowUS), To: next.From}).Unused()
	}
	if p.Err, p.stretches = err, stretches; p.Current.Account == nil {
		p.Err = fmt.Errorf("tenant %q has no open period at %s, so this machine's clock is behind", h.tenant, instant(nowUS).Format(time.RFC3339))
	}
	if p.Err != nil {
		return p
	}
	p.Current.Today = slices.IndexFunc(p.Current.charged, func(part Part) bool { return part.holds(nowUS) })
	for _, part := range p.Current.charged {
		currencies[part.Price.Currency] = currencies[part.Price.Currency] || part.Prepaid
	}
	for _, g := range h.grants {
		currencies[g.Currency] = true
	}
	for _, s := range stretches {
		currencies[s.Currency] = currencies[s.Currency] || !s.drawn().IsZero()
	}
	for _, currency := range slices.Sorted(maps.Keys(currencies)) {
		if currencies[currency] {
			p.Balances = append(p.Balances, balanceOf(currency, h.grants, stretches, nowUS, history))
		}
	}
	return p
}
