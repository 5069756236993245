package billing

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// draft is a period on its way to being closed or previewed.
type draft struct {
	ledger *Ledger
	period Period
	tenant string // the only one asked for, or ""
	now    time.Time
	config *configHistory
	done   *closedPeriod
	// lastPin tells whether another close has committed since the tables were read.
	lastPin int64
	// roster is who is still open. A close narrows it to those who can close.
	roster
	// provenCorrections makes a preview leave out the corrections that a close would defer.
	provenCorrections bool

	// What [draft.gatherUsage] adds.
	usages      []*accountUsage // in the order of tenants
	revisions   []*revision
	corrections map[string][]Line // by tenant
}

// draftNow drafts a period under the configuration as it is now.
func (l *Ledger) draftNow(ctx context.Context, p Period, tenant string) (*draft, error) {
	config, err := l.configHistory(ctx)
	if err != nil {
		return nil, err
	}
	d, err := l.draft(ctx, config, p, tenant)
	if err != nil {
		return nil, err
	}
	return d, d.checkClosedTenant(ctx)
}

func (l *Ledger) draft(ctx context.Context, config *configHistory, p Period, tenant string) (d *draft, err error) {
	if _, err := ParsePeriod(string(p)); err != nil {
		return nil, err
	}
	if tenant != "" && !rules.IsName(tenant) {
		return nil, fmt.Errorf("%w: %.80q cannot be a tenant's name", ErrInvalid, tenant)
	}
	d = &draft{ledger: l, period: p, tenant: tenant, config: config}
	if err := l.db.QueryRowContext(ctx, `SELECT pins FROM billing_head`).Scan(&d.lastPin); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	if d.now, err = l.now(ctx); err != nil {
		return nil, err
	}
	var months [3]*closedPeriod
	for i := range months {
		if months[i], err = l.closedPeriod(ctx, p.plus(i-1), tenant, false); err != nil {
			return nil, err
		}
	}
	d.done = months[1]
	return d, d.enroll(months[0], months[2])
}

// enroll puts everyone who is still open on the roster, given the months on either side.
func (d *draft) enroll(before, after *closedPeriod) error {
	listed := d.listed(before, after)
	d.leftOut = func(tenant string) bool { return listed[tenant] || d.done.has(tenant) }
	for _, name := range slices.Sorted(maps.Keys(listed)) {
		if d.done.closed(name) != nil {
			continue
		}
		c, err := d.config.calendar(d.period, name)
		if err != nil {
			return err
		}
		// A closed month on either side fixes the bound that it shares with this one, even if the time zone has changed since.
		bounds := c.span()
		if a := before.closed(name); a != nil {
			bounds.FromUS = a.To.UnixMicro()
		}
		if a := after.closed(name); a != nil {
			bounds.ToUS = a.From.UnixMicro()
		}
		d.accounts = append(d.accounts, d.config.account(name, c.within(bounds)))
	}
	if d.tenant != "" || d.done.unlisted != nil {
		return nil
	}
	c, err := d.config.calendar(d.period, "")
	if err != nil {
		return err
	}
	d.unlisted = &unlisted{
		V: accountVersion, Anonymous: d.config.account(schemas.AnonymousPrefix, c), Named: d.config.account("", c),
		Except: map[string]bool{}, Snapshot: d.config.snapshot,
	}
	return nil
}

// listed returns the tenants that need an account of their own.
func (d *draft) listed(before, after *closedPeriod) map[string]bool {
	if d.tenant != "" {
		return map[string]bool{d.tenant: true}
	}
	if d.done.unlisted != nil {
		return d.done.unlisted.Except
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

func (d *draft) empty() bool { return len(d.accounts) == 0 && d.unlisted == nil }

func (d *draft) noTenant() error {
	return fmt.Errorf("tenant %q: %w; it is not configured, and has no record in %s", d.tenant, ErrNotFound, d.period)
}

// checkClosedTenant keeps a misspelt name from passing for one of the unlisted tenants that have been closed.
func (d *draft) checkClosedTenant(ctx context.Context) error {
	a := d.done.closed(d.tenant)
	if d.tenant == "" || a == nil || d.done.has(d.tenant) || d.config.tenants[d.tenant] != nil {
		return nil
	}
	usages, err := d.ledger.measure(ctx, &roster{accounts: []*Account{a}}, nil, d.tenant)
	if err == nil && !usages[d.tenant].called {
		return d.noTenant()
	}
	return err
}

// leave takes off the roster those whose bounds cannot close, and returns their outcomes.
func (d *draft) leave(why Status, cannot func(books.Range) bool) (left []Outcome) {
	d.accounts = slices.DeleteFunc(d.accounts, func(a *Account) bool {
		if !cannot(a.Range()) {
			return false
		}
		left = append(left, Outcome{a.Tenant, d.period, why, a.To})
		if d.unlisted != nil {
			d.unlisted.Except[a.Tenant] = true
		}
		return true
	})
	if d.unlisted != nil && cannot(d.unlisted.Named.Range()) {
		left = append(left, Outcome{Others, d.period, why, d.unlisted.Named.To})
		d.unlisted = nil
	}
	return left
}

func (d *draft) leaveUnended() []Outcome {
	return d.leave(StatusNotEnded, func(r books.Range) bool { return r.ToUS > d.now.UnixMicro() })
}

// gatherUsage reads the roster's usage, from a pin or else from what has arrived, and finds the corrections that it is owed.
func (d *draft) gatherUsage(ctx context.Context, pin *books.Pin, wait time.Duration) error {
	usages, err := d.ledger.measure(ctx, &d.roster, pin, d.tenant)
	if err != nil {
		return err
	}
	if d.revisions, err = d.revise(ctx, pin != nil || d.provenCorrections, wait); err != nil {
		return err
	}
	d.takeCorrections(usages)
	if t := usages[d.tenant]; d.tenant != "" && d.config.tenants[d.tenant] == nil && !t.called && d.corrections[d.tenant] == nil {
		return d.noTenant()
	}
	d.usages = slices.SortedFunc(maps.Values(usages), func(a, b *accountUsage) int { return byTenant(a.Account, b.Account) })
	return nil
}

// takeCorrections keeps the corrections of the tenants on the roster. An unlisted one that has not called gets an empty usage to carry them.
func (d *draft) takeCorrections(usages map[string]*accountUsage) {
	d.corrections = map[string][]Line{}
	for _, r := range d.revisions {
		for _, c := range r.corrections {
			tenant := c.account.Tenant
			if usages[tenant] == nil && d.isUnlisted(tenant) {
				usages[tenant] = newUsage(d.unlisted.account(tenant))
			}
			if usages[tenant] == nil {
				r.partial = true // it waits for that tenant's next close
				continue
			}
			d.corrections[tenant] = append(d.corrections[tenant], c.lines...)
			r.applied = append(r.applied, c.account)
		}
	}
}

// bill prices one tenant, and returns its account and its provisional invoices. The
// draft keeps neither, so that a close holds only one tenant's lines at a time.
func (d *draft) bill(t *accountUsage) (a Account, invoices []Invoice, err error) {
	a = *t.Account
	if a.Billed, err = t.lines(); err != nil {
		return a, nil, err
	}
	return a, d.config.invoices(&a, slices.Concat(a.Billed, d.corrections[a.Tenant])), nil
}
