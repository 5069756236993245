package billing

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/pipeline"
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
	// last is the ledger's numbers when the tables were read. They tell whether another close has committed since.
	last lastIDs
	// exclusions is the log as it was then. A later entry is left to a later close.
	exclusions ExclusionLog
	// replaces is the void invoice that a reissue is for, or nil.
	replaces *Invoice
	// onlyCorrecting, if set, is the one earlier period that is priced again.
	onlyCorrecting Period
	// roster is who is still open. A close narrows it to those who can close.
	roster
	// seconds is the second periods of the same month that are open for some tenant, and closedSeconds those that are closed for some.
	seconds, closedSeconds []Period

	// These are set by [draft.prepare]. holderNames lists all who have a balance, and holders has those on the roster, once they have drawn.
	revisions   []*revision
	holderNames []string
	holders     map[string]*holder
	// carried has, by tenant, the lines that voids have left for these invoices.
	carried     map[string][]Line
	commitments commitments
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
	return d, cmp.Or(d.checkExists(), d.checkClosedTenant(ctx))
}

func (l *Ledger) draft(ctx context.Context, config *configHistory, p Period, tenant string) (d *draft, err error) {
	if _, err := ParsePeriod(string(p)); err != nil {
		return nil, err
	}
	if tenant != "" && !rules.IsName(tenant) {
		return nil, fmt.Errorf("%w: %.80q cannot be a tenant's name", ErrInvalid, tenant)
	}
	d = &draft{ledger: l, period: p, tenant: tenant, config: config}
	if err := l.db.QueryRowContext(ctx, `SELECT pins, invoices FROM billing_head`).Scan(&d.last.pins, &d.last.invoices); err != nil {
		return nil, fmt.Errorf("control store: %w", err)
	}
	if d.exclusions, err = readExclusions(ctx, l.db, `TRUE`); err != nil {
		return nil, err
	}
	d.exclusions = l.supposed.withExclusion(d.exclusions)
	d.excluded = d.exclusions.inForce()
	if d.now, err = l.now(ctx); err != nil {
		return nil, err
	}
	closed, err := l.closedAround(ctx, config, p.Month(), tenant)
	if err != nil {
		return nil, err
	}
	for _, m := range closed {
		if m.period.IsSecond() && m.period.Month() == p && len(m.accounts) > 0 {
			d.closedSeconds = append(d.closedSeconds, m.period)
		}
	}
	d.done = closed.named(p)
	return d, d.enroll(closed)
}

// enroll puts everyone who is still open on the roster, given what is closed around the period.
func (d *draft) enroll(closed closedPeriods) error {
	month := d.period.Month()
	listed := d.listed(closed.named(month.plus(-1)), closed.named(month.plus(1)))
	d.leftOut = func(tenant string) bool { return listed[tenant] || d.done.has(tenant) }
	names := slices.Collect(maps.Keys(listed))
	for name := range d.config.hasBillingDay {
		if d.tenant == "" && !listed[name] {
			names = append(names, name) // it may have a second period
		}
	}
	slices.Sort(names)
	var fixed []fixedPeriod
	for _, name := range names {
		if !d.config.hasBillingDay[name] && d.done.closed(name) != nil {
			continue
		}
		fixed = closed.appendOf(fixed[:0], name)
		open, err := d.config.openPeriods(month, name, fixed)
		if err != nil {
			return err
		}
		for _, c := range open {
			if c.period == d.period && (listed[name] || c.period.IsSecond()) {
				d.accounts = append(d.accounts, d.config.account(name, c))
			} else if c.period > d.period && !slices.Contains(d.seconds, c.period) {
				d.seconds = append(d.seconds, c.period)
			}
		}
	}
	if slices.Sort(d.seconds); d.tenant != "" || d.done.unlisted != nil || d.period.IsSecond() {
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
	if d.period.IsSecond() {
		return nil
	}
	if d.done.unlisted != nil {
		return d.done.unlisted.Except
	}
	listed, utc, widest := map[string]bool{}, d.period.utc(), d.period.widest()
	for name, t := range d.config.tenants {
		if !t.deletedBefore(widest.FromUS) {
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

// checkExists refuses a date that names no second period.
func (d *draft) checkExists() error {
	if !d.period.IsSecond() || !d.empty() || len(d.done.accounts) > 0 {
		return nil
	}
	return fmt.Errorf("period %s: %w; a date names only a tenant's second period in a month, and the first to start in it is %s", d.period, ErrNotFound, d.period.Month())
}

// checkClosedTenant keeps a misspelt name from passing for one of the unlisted tenants that have been closed.
func (d *draft) checkClosedTenant(ctx context.Context) error {
	a := d.done.closed(d.tenant)
	if d.tenant == "" || a == nil || d.done.has(d.tenant) || d.config.tenants[d.tenant] != nil {
		return nil
	}
	return d.ledger.measure(ctx, &roster{accounts: []*Account{a}}, nil, d.tenant, func(t *accountUsage) error {
		if !t.called {
			return d.noTenant()
		}
		return nil
	})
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

// bill is one tenant, priced.
type bill struct {
	account   Account
	invoices  []Invoice // provisional
	corrected []Account // its earlier periods that the invoices correct, with their new Billed
	drawings  []Drawing // with no pin yet
}

// eachBill reads the roster's usage, from a pin or else from what has arrived, and prices one tenant
// at a time, in order. The draft keeps none of it. [draft.prepare] must have been called.
func (d *draft) eachBill(ctx context.Context, pin *books.Pin, each func(*bill) error) error {
	// Pricing takes about as long as encoding the result, so they run side by side.
	return pipeline.Run(batchSize, func(send func(*bill) error) error { return d.priceEach(ctx, pin, send) }, each)
}

func (d *draft) priceEach(ctx context.Context, pin *books.Pin, each func(*bill) error) error {
	return d.ledger.measure(ctx, &d.roster, pin, d.tenant, func(t *accountUsage) (err error) {
		b := bill{account: *t.Account}
		if b.account.Billed, err = t.lines(); err != nil {
			return err
		}
		lines := slices.Clip(b.account.Billed)
		for _, l := range d.carried[t.Tenant] {
			lines = append(lines, l.carriedOn(l.Voided))
		}
		for _, r := range d.revisions {
			if earlier := r.owing[t.Tenant]; earlier != nil {
				corrected, corrections, err := d.ledger.correction(ctx, earlier)
				if err != nil {
					return err
				}
				b.corrected, lines = append(b.corrected, corrected), append(lines, corrections...)
			}
		}
		if d.tenant != "" && d.config.tenants[d.tenant] == nil && !t.called && b.corrected == nil && d.carried[t.Tenant] == nil && d.replaces == nil {
			return d.noTenant()
		}
		trueUps, progress, err := d.commitments.trueUp(&b)
		if err != nil {
			return err
		}
		lines = append(lines, trueUps...)
		if b.invoices = d.config.invoices(&b.account, append(lines, d.payFromBalance(&b)...)); len(b.invoices) > 0 {
			b.invoices[0].Uncharged = t.uncharged
		}
		for i := range b.invoices {
			b.invoices[i].Commitment = progress[b.invoices[i].Currency]
		}
		return each(&b)
	})
}
