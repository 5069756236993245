package billing

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// draft is a period on its way to being closed or previewed.
type draft struct {
	period Period
	tenant string // the only one asked for, or ""
	now    time.Time
	config *history
	done   *month
	// lastPin tells whether another close has committed since the tables were read.
	lastPin int64
	// roster is who is still open. A close narrows it to those who can close.
	roster

	// What pricing adds.
	closing   []*Account
	invoices  []Invoice
	revisions []*revision
}

func (l *Ledger) draft(ctx context.Context, config *history, p Period, tenant string) (d *draft, err error) {
	if _, err := ParsePeriod(string(p)); err != nil {
		return nil, err
	}
	if tenant != "" && !rules.IsName(tenant) {
		return nil, fmt.Errorf("%w: %.80q cannot be a tenant's name", ErrInvalid, tenant)
	}
	d = &draft{period: p, tenant: tenant, config: config}
	if err := l.db.QueryRowContext(ctx, `SELECT pins FROM billing_head`).Scan(&d.lastPin); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	if d.now, err = l.now(ctx); err != nil {
		return nil, err
	}
	var months [3]*month
	for i := range months {
		if months[i], err = l.month(ctx, p.plus(i-1), tenant, false); err != nil {
			return nil, err
		}
	}
	before, after := months[0], months[2]
	d.done = months[1]

	listed := d.listed(before, after)
	d.apart = func(tenant string) bool { return listed[tenant] || d.done.has(tenant) }
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		if d.done.closed(name) != nil {
			continue
		}
		c, err := config.calendar(p, name)
		if err != nil {
			return nil, err
		}
		// A closed neighbour has the last word on the bound that they share.
		bounds := c.span()
		if a := before.closed(name); a != nil {
			bounds.FromUS = a.To.UnixMicro()
		}
		if a := after.closed(name); a != nil {
			bounds.ToUS = a.From.UnixMicro()
		}
		d.accounts = append(d.accounts, config.account(name, c.within(bounds)))
	}
	if tenant == "" && d.done.others == nil {
		c, err := config.calendar(p, "")
		if err != nil {
			return nil, err
		}
		d.others = &others{V: formatVersion, Anonymous: config.account(rules.AnonymousPrefix, c), Named: config.account("", c), Except: map[string]bool{}}
	}
	return d, nil
}

// listed returns the tenants that need an account of their own.
func (d *draft) listed(before, after *month) map[string]bool {
	if d.tenant != "" {
		return map[string]bool{d.tenant: true}
	}
	if d.done.others != nil {
		return d.done.others.Except
	}
	listed, utc := map[string]bool{}, d.period.utc()
	for name, t := range d.config.tenants {
		if !t.deletedBefore(d.period.widest().FromUS) {
			listed[name] = true
		}
	}
	for name, a := range before.accounts {
		if a.To.UnixMicro() != utc.FromUS {
			listed[name] = true
		}
	}
	for name, a := range after.accounts {
		if a.From.UnixMicro() != utc.ToUS {
			listed[name] = true
		}
	}
	return listed
}

func (d *draft) empty() bool { return len(d.accounts) == 0 && d.others == nil }

func (d *draft) noTenant() error {
	return fmt.Errorf("tenant %q: %w; it is not configured, and has no record in %s", d.tenant, ErrNotFound, d.period)
}

// checkClosedTenant keeps a misspelt name from passing for one of the unlisted tenants that have been closed.
func (l *Ledger) checkClosedTenant(ctx context.Context, d *draft) error {
	a := d.done.closed(d.tenant)
	if d.tenant == "" || a == nil || d.done.has(d.tenant) || d.config.tenants[d.tenant] != nil {
		return nil
	}
	tallies, err := l.measure(ctx, &roster{accounts: []*Account{a}}, nil, d.tenant)
	if err == nil && !tallies[d.tenant].called {
		return d.noTenant()
	}
	return err
}

// price makes provisional invoices for the roster, from a pin or else from what has arrived.
func (l *Ledger) price(ctx context.Context, d *draft, pin *consumers.Pin, wait time.Duration) error {
	tallies, err := l.measure(ctx, &d.roster, pin, d.tenant)
	if err != nil {
		return err
	}
	if d.revisions, err = l.revise(ctx, d, pin != nil, wait); err != nil {
		return err
	}
	corrections := map[string][]Line{}
	for _, r := range d.revisions {
		for _, c := range r.corrections {
			tenant := c.account.Tenant
			if tallies[tenant] == nil && d.amongOthers(tenant) {
				tallies[tenant] = newTally(d.others.account(tenant))
			}
			if tallies[tenant] == nil {
				r.unsettled = true // it waits for that tenant's next close
				continue
			}
			corrections[tenant], r.applied = append(corrections[tenant], c.lines...), append(r.applied, c.account)
		}
	}
	for _, tenant := range slices.Sorted(maps.Keys(tallies)) {
		t := tallies[tenant]
		if tenant == d.tenant && d.config.tenants[tenant] == nil && !t.called && corrections[tenant] == nil {
			return d.noTenant()
		}
		if t.Billed, err = t.lines(); err != nil {
			return err
		}
		d.closing = append(d.closing, t.Account)
		d.invoices = append(d.invoices, d.config.invoices(t.Account, slices.Concat(t.Billed, corrections[tenant]))...)
	}
	return nil
}
