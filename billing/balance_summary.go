package billing

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// BalanceSummary is a [Balance] as people and other programs are shown it. Its amounts are exact, so they may have many decimals.
type BalanceSummary struct {
	Tenant    string         `json:"tenant"`
	Currency  string         `json:"currency"`
	Granted   string         `json:"granted"`
	Spent     string         `json:"spent"`
	Expired   string         `json:"expired"`
	Revoked   string         `json:"revoked" doc:"The unused parts of grants that were taken back."`
	Available string         `json:"available" doc:"Granted less spent, expired and revoked. It may be below 0 on a prepaid plan."`
	Grants    []GrantSummary `json:"grants"`

	Prepaid    bool      `json:"prepaid" doc:"Whether the tenant's plan refuses what this balance cannot cover."`
	DailySpend string    `json:"daily_spend" doc:"The mean of the last 7 days, or of the time since the first spending."`
	RunsOut    time.Time `json:"runs_out,omitzero" doc:"When the last grant will be used up at that pace, or expire. Absent for never, or if nothing is left."`
	Causes     []Cause   `json:"causes,omitempty" doc:"Why the balance is below 0: events, imports, overrun, price_change or unenforced."`
	// OtherCurrencies lists the tenant's other balances.
	OtherCurrencies []string `json:"other_currencies,omitempty"`
}

// GrantSummary is a [GrantState] in a [BalanceSummary]. Amount is the sum of the four amounts after it.
type GrantSummary struct {
	ID        string    `json:"id"`
	Tenant    string    `json:"tenant"`
	Currency  string    `json:"currency"`
	Amount    string    `json:"amount"`
	Spent     string    `json:"spent"`
	Expired   string    `json:"expired"`
	Revoked   string    `json:"revoked"`
	Available string    `json:"available"`
	AddedAt   time.Time `json:"added_at"`
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	RevokedAt time.Time `json:"revoked_at,omitzero"`
}

func (g *GrantState) summary(nowUS int64) GrantSummary {
	f := func(amount schemas.Quantity) string { return price.FormatExact(amount, g.Currency) }
	none := f(schemas.Quantity{})
	s := GrantSummary{g.ID, g.Tenant, g.Currency, f(g.Amount), f(g.Drawn), none, none, none, g.AddedAt, g.ExpiresAt, g.RevokedAt}
	switch {
	case !g.RevokedAt.IsZero():
		s.Revoked = f(g.Unused)
	case g.EndUS() <= nowUS:
		s.Expired = f(g.Unused)
	default:
		s.Available = f(g.Unused)
	}
	return s
}

// summary needs the position to have been read with its history.
func (p *Position) summary(b *Balance) BalanceSummary {
	f := func(amount schemas.Quantity) string { return price.FormatExact(amount, b.Currency) }
	pace := b.pace(p.NowUS)
	s := BalanceSummary{
		Tenant: p.Tenant, Currency: b.Currency, Granted: f(b.Granted), Spent: f(b.Spent), Expired: f(b.Expired), Revoked: f(b.Revoked),
		Available: b.Available().Format(b.Currency), Grants: []GrantSummary{}, Causes: b.Causes, RunsOut: b.runsOut(p.NowUS, pace),
	}
	decimals, _ := price.MinorUnits(b.Currency)
	s.DailySpend = fmt.Sprintf("%.*f", decimals, pace*float64(books.DayUS))
	if today := p.today(); today != nil {
		s.Prepaid = today.Prepaid && today.Price.Currency == b.Currency
	}
	for i := range b.Grants {
		s.Grants = append(s.Grants, b.Grants[i].summary(p.NowUS))
	}
	for _, other := range p.Balances {
		if other.Currency != b.Currency {
			s.OtherCurrencies = append(s.OtherCurrencies, other.Currency)
		}
	}
	return s
}

// today returns the tenant's terms now, or nil if it has no price.
func (p *Position) today() *Part {
	if p.Current.Today < 0 {
		return nil
	}
	return &p.Current.charged[p.Current.Today]
}

// one reads a balance with its history. With no currency it is that of the tenant's price, or else of its only or first balance.
func (b *Balances) one(ctx context.Context, tenant, currency string) (*Position, *Balance, error) {
	currency = strings.ToUpper(currency)
	if _, known := price.MinorUnits(currency); currency != "" && !known {
		return nil, nil, fmt.Errorf("%w: %.40q is not an ISO 4217 currency, such as USD", ErrInvalid, currency)
	}
	positions, err := b.Read(ctx, BalanceQuery{Tenants: []string{tenant}, History: true})
	if len(positions) == 0 {
		return nil, nil, cmp.Or(err, unknownTenant(tenant))
	}
	p := &positions[0]
	if p.Err != nil {
		return nil, nil, p.Err
	}
	if today := p.today(); today != nil && (len(p.Balances) == 0 || p.Balance(today.Price.Currency) != nil) {
		currency = cmp.Or(currency, today.Price.Currency)
	} else if len(p.Balances) > 0 {
		currency = cmp.Or(currency, p.Balances[0].Currency)
	}
	return p, cmp.Or(p.Balance(currency), &Balance{Currency: currency}), nil
}

// Show returns a tenant's balance in a currency or, given none, in that of its price.
func (b *Balances) Show(ctx context.Context, tenant, currency string) (BalanceSummary, error) {
	p, balance, err := b.one(ctx, tenant, currency)
	if err != nil {
		return BalanceSummary{}, err
	}
	return p.summary(balance), nil
}

func (b *Balances) summaryOf(ctx context.Context, g *Grant) (GrantSummary, error) {
	s, err := b.Show(ctx, g.Tenant, g.Currency)
	if i := slices.IndexFunc(s.Grants, func(shown GrantSummary) bool { return shown.ID == g.ID }); i >= 0 {
		return s.Grants[i], nil
	}
	return GrantSummary{}, cmp.Or(err, fmt.Errorf("grant %q: %w", g.ID, ErrNotFound))
}

// BalancePage is some holders' balances, in the order of tenants and currencies.
type BalancePage struct {
	Balances []BalanceSummary `json:"balances"`
	// Unpriced says, for each tenant that is left out, why its usage cannot be priced.
	Unpriced []string `json:"unpriced,omitempty"`
	Next     string   `json:"next,omitempty"`
}

// List returns the balances of up to limit tenants whose names come after one.
func (b *Balances) List(ctx context.Context, after string, limit int) (BalancePage, error) {
	tenants, err := b.Holders(ctx)
	if err != nil {
		return BalancePage{}, err
	}
	tenants = slices.DeleteFunc(tenants, func(tenant string) bool { return tenant <= after })
	page, err := b.Summaries(ctx, tenants[:min(len(tenants), limit)])
	if len(tenants) > limit {
		page.Next = tenants[limit-1]
	}
	return page, err
}

// Summaries returns some tenants' balances, all on one page.
func (b *Balances) Summaries(ctx context.Context, tenants []string) (BalancePage, error) {
	page := BalancePage{Balances: []BalanceSummary{}}
	positions, err := b.Read(ctx, BalanceQuery{Tenants: tenants, History: true})
	for _, p := range positions {
		if p.Err != nil {
			page.Unpriced = append(page.Unpriced, p.Err.Error())
		}
		for i := range p.Balances {
			page.Balances = append(page.Balances, p.summary(&p.Balances[i]))
		}
	}
	return page, err
}

// BalanceHistory is a balance on each day on which it changed, oldest first.
type BalanceHistory struct {
	Tenant   string       `json:"tenant"`
	Currency string       `json:"currency"`
	Timezone string       `json:"timezone"`
	Days     []BalanceDay `json:"days"`
}

// BalanceDay is one day of a [BalanceHistory].
type BalanceDay struct {
	Day     string `json:"day"`
	Granted string `json:"granted"`
	Spent   string `json:"spent"`
	Expired string `json:"expired"`
	Revoked string `json:"revoked"`
	Closing string `json:"closing"`
}

// History is like [Balances.Show]. Its days are in the tenant's time zone.
func (b *Balances) History(ctx context.Context, tenant, currency string) (BalanceHistory, error) {
	p, balance, err := b.one(ctx, tenant, currency)
	if err != nil {
		return BalanceHistory{}, err
	}
	h := BalanceHistory{Tenant: tenant, Currency: balance.Currency, Timezone: p.Current.Account.Timezone, Days: []BalanceDay{}}
	zone, err := time.LoadLocation(h.Timezone)
	if err != nil {
		return h, err
	}
	f := func(amount schemas.Quantity) string { return price.FormatExact(amount, h.Currency) }
	var day, total Flows
	for _, e := range balance.Entries {
		date := instant(e.TimeUS).In(zone).Format(time.DateOnly)
		if n := len(h.Days); n == 0 || h.Days[n-1].Day != date {
			day, h.Days = Flows{}, append(h.Days, BalanceDay{})
		}
		day.Add(e.Flows)
		total.Add(e.Flows)
		h.Days[len(h.Days)-1] = BalanceDay{date, f(day.Granted), f(day.Spent), f(day.Expired), f(day.Revoked), total.net().Format(h.Currency)}
	}
	return h, nil
}
