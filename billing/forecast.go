package billing

// What a close would do now, and what would keep it from doing all.

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/schemas"
)

// CloseState is how far a period has been closed.
type CloseState struct {
	// Closed and Open count tenants. Unlisted ones count only once they have an invoice.
	Closed, Open int
	// Begun says that it is closed for anyone, even if only for the unlisted tenants, and Done that it is for all.
	Begun, Done bool
	// Owing says that an open tenant's period has started, on a price that it owes whether or not it calls.
	Owing bool
	// Endings has the open tenants by when their period ends, earliest first. [Others] stands for the unlisted ones.
	Endings []Ending
	// SecondPeriods start in the same month, for some tenants.
	SecondPeriods []Period
}

// Ending is the tenants whose period ends at one moment. Some has the first few of them.
type Ending struct {
	At      time.Time
	Tenants int
	Some    []string
}

// NamedTenants is the most tenants that an [Ending] names.
const NamedTenants = 5

// draftFromCache is [Ledger.draftNow] for all tenants, without reading the whole configuration again.
func (l *Ledger) draftFromCache(ctx context.Context, p Period) (*draft, error) {
	shared, err := l.Balances.configNow(ctx)
	if err != nil {
		return nil, err
	}
	config, err := shared.with(nil) // a copy, since drafting fills its caches
	if err == nil {
		config, err = l.withPastCloses(ctx, config)
	}
	if err != nil {
		return nil, err
	}
	d, err := l.draft(ctx, config, p, "")
	if err != nil {
		return nil, err
	}
	return d, d.checkExists()
}

// CloseState prices nobody, and does not need the warehouse.
func (l *Ledger) CloseState(ctx context.Context, p Period) (CloseState, error) {
	d, err := l.draftFromCache(ctx, p)
	if err != nil {
		return CloseState{}, err
	}
	s := CloseState{
		Closed: len(d.done.accounts), Open: len(d.accounts), Begun: len(d.done.accounts) > 0 || d.done.unlisted != nil, Done: d.empty(),
		SecondPeriods: slices.Compact(slices.Sorted(slices.Values(slices.Concat(d.seconds, d.closedSeconds)))),
	}
	endings := map[int64]Ending{}
	for _, a := range d.accounts {
		e := endings[a.To.UnixMicro()]
		if e.Tenants++; len(e.Some) < NamedTenants {
			e.Some = append(e.Some, a.Tenant)
		}
		endings[a.To.UnixMicro()] = e
		s.Owing = s.Owing || !a.From.After(d.now) && slices.ContainsFunc(a.Parts, func(p Part) bool { return p.Price != nil && !p.IfSeen })
	}
	if o := d.unlisted; o != nil && endings[o.Named.To.UnixMicro()].Tenants == 0 {
		endings[o.Named.To.UnixMicro()] = Ending{Some: []string{Others}}
	}
	for _, atUS := range slices.Sorted(maps.Keys(endings)) {
		s.Endings = append(s.Endings, Ending{instant(atUS), endings[atUS].Tenants, endings[atUS].Some})
	}
	return s, nil
}

// Forecast is what a close would meet now.
type Forecast struct {
	// PreviewID is that of a [Preview]. It is empty if nobody is open.
	PreviewID string
	// Proof covers every tenant's period or, of one that is under way, its whole quarter hours so far. SoFar says which.
	Proof proof.Proof
	SoFar bool
	// Unproven lists, in order, the tenants whose period has ended and cannot close for want of a proof.
	Unproven []string
	// Closable says that a close would take some tenant.
	Closable bool
	// Refusal is why a close would take nobody, whatever their dates and proofs. It is usually empty.
	Refusal string
}

// Forecast waits for no stream. It gives each provisional invoice to a function, with the status that a close would give its tenant.
func (l *Ledger) Forecast(ctx context.Context, p Period, each func(*Invoice, Status)) (f Forecast, err error) {
	d, err := l.draftFromCache(ctx, p)
	if err != nil {
		return f, err
	}
	// Streams seal every few seconds, so the last minute may not be sealed yet.
	span := d.wholeSpan()
	if f.SoFar = span.ToUS > d.now.UnixMicro(); f.SoFar {
		span.ToUS = max(span.FromUS, schemas.QuarterOf(d.now.Add(-time.Minute).UnixMicro()))
	}
	if f.Proof = (proof.Proof{Range: span, ThroughUS: span.ToUS, Complete: true}); span.FromUS < span.ToUS {
		f.Proof, err = l.prover.Prove(ctx, span, 0)
	}
	if err != nil || d.empty() {
		return f, err
	}
	if err := d.findClosable(ctx, &f); err != nil {
		return f, err
	}
	all := amountsAt(d.now)
	err = d.eachInvoice(ctx, true, 0, func(inv *Invoice) error {
		if all.add(inv); inv.Provisional {
			each(inv, f.statusOf(d, inv))
		}
		return nil
	})
	f.PreviewID = all.id()
	return f, err
}

// findClosable takes the first steps of a close, on a copy of the roster.
func (d *draft) findClosable(ctx context.Context, f *Forecast) error {
	trial, result := *d, newResult()
	if trial.accounts = slices.Clone(d.accounts); d.unlisted != nil {
		trial.unlisted = new(*d.unlisted)
		trial.unlisted.Except = maps.Clone(d.unlisted.Except)
	}
	if trial.leaveUnended(); !f.Proof.Complete {
		if _, err := trial.prove(ctx, &result, 0); err != nil {
			return err
		}
	}
	for _, o := range result.Tenants {
		f.Unproven = append(f.Unproven, o.Tenant)
	}
	slices.Sort(f.Unproven)
	if trial.empty() {
		return nil
	}
	err := trial.checkBegun(ctx)
	if f.Closable = err == nil; errors.Is(err, ErrInvalid) {
		f.Refusal, err = err.Error()[len(ErrInvalid.Error()+": "):], nil
	}
	return err
}

func (f *Forecast) statusOf(d *draft, inv *Invoice) Status {
	name := inv.Tenant
	if d.isUnlisted(name) {
		name = Others
	}
	if inv.To.After(d.now) {
		return StatusNotEnded
	} else if _, found := slices.BinarySearch(f.Unproven, name); found {
		return StatusIncomplete
	}
	return StatusClosed
}

// wholeSpan is [Ledger.Span] for a draft of all tenants.
func (d *draft) wholeSpan() books.Range {
	span := d.span()
	if !d.period.IsSecond() {
		span = union(span, d.period.utc())
	}
	for _, a := range d.done.accounts {
		span = union(span, a.Range())
	}
	return span
}
