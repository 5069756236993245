package spending

// This file turns one tenant's position in the books into adjustments. It has no clock and no I/O.

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// inFlightUS is how long before a new month or price a request may start, and still be taken to end in it.
	inFlightUS = int64(10 * time.Minute / time.Microsecond)
	// recheckUS is how soon a figure is worked out again while it holds money back for records that are on their way.
	recheckUS = int64(2 * time.Second / time.Microsecond)
	// forgetTopUpUS is longer than a silent gateway's right lasts, so that none goes by a top-up that was replaced before then.
	forgetTopUpUS = int64(8 * 24 * time.Hour / time.Microsecond)
)

// figures works out one tenant's adjustments.
type figures struct {
	*billing.Position
	snapshot *rules.Snapshot
	// completeUS is the time before which the books have all that gateways have served.
	completeUS int64
	months     []billing.PeriodUsage // this one and the next
	spans      []span
	now        rules.Standing

	stored map[allocator.Key]allocator.Adjustment
	out    []allocator.Adjustment
	// funds is what the configuration should say of the balance, if it does not.
	funds *rules.Funds
	// shortUS has, by currency, when a balance first fails to cover what it keeps back.
	shortUS map[string]int64
	// dueUS is when time alone makes the figures worth working out again.
	dueUS int64
}

// span is a run of days at one price, as both the books and gateways see it.
type span struct {
	billing.Part
	month, part int
	standing    rules.Standing
	// free has, for each charge, the units that gateways may serve without a balance and that the books have no record of yet.
	// The books would charge for those beyond costless.
	free, costless []schemas.Quantity
}

func newFigures(p *billing.Position, snapshot *rules.Snapshot, completeUS int64) *figures {
	f := &figures{Position: p, snapshot: snapshot, completeUS: completeUS, months: []billing.PeriodUsage{p.Current}, dueUS: p.Current.Account.To.UnixMicro()}
	if p.Next != nil {
		f.months = append(f.months, p.Next.Unused())
	}
	if f.now = f.standingAt(p.NowUS); f.now.MovesAfter(p.NowUS) {
		// Until a change of billing day takes effect, the gate's month may end before the books' does.
		_, end := f.now.Bounds(rules.Month, time.UnixMicro(p.NowUS))
		f.dueAt(end.UnixMicro())
	}
	for m := range f.months {
		for i, part := range f.months[m].Charged() {
			if part.To.UnixMicro() > completeUS {
				atUS := min(max(part.From.UnixMicro(), p.NowUS), part.To.UnixMicro()-1)
				f.spans = append(f.spans, span{Part: part, month: m, part: i, standing: f.standingAt(atUS)})
			}
			f.dueAt(part.From.UnixMicro())
		}
	}
	return f
}

func (f *figures) standingAt(timeUS int64) rules.Standing {
	return f.snapshot.Standing(rules.NamedPrincipal(f.Tenant, "", ""), timeUS)
}

func (f *figures) dueAt(timeUS int64) {
	if timeUS > f.NowUS {
		f.dueUS = min(f.dueUS, timeUS)
	}
}

func (s *span) startUS(nowUS int64) int64 { return max(s.From.UnixMicro(), nowUS) }

// isOver reports whether the span has ended. Some of its records may still be on their way.
func (s *span) isOver(nowUS int64) bool { return s.To.UnixMicro() <= nowUS }

// allowances returns none if the configuration changed between the two readings. Another is then due anyway.
func (s *span) allowances() []*rules.Quota {
	if t := s.standing.Tariff; t != nil && len(t.Rates) == len(s.Price.Charges) {
		return t.Allowances
	}
	return nil
}

// monthlySpend returns the tenant's monthly spend limit, or nil.
func monthlySpend(st *rules.Standing) *rules.Quota {
	if st.Terms == nil || st.Tariff == nil {
		return nil
	}
	quotas := st.Quotas()
	if i := slices.IndexFunc(quotas, (*rules.Quota).IsMonthlySpend); i >= 0 {
		return quotas[i]
	}
	return nil
}

func balanceAdjustment(tenant, currency string, nowUS int64) allocator.Adjustment {
	return enforcer.AdjustmentOf(rules.BalanceQuota(currency), tenant, rules.UTC, nowUS)
}

// keys lists those whose stored adjustments [figures.work] needs.
func (f *figures) keys() (keys []allocator.Key) {
	for _, b := range f.Balances {
		keys = append(keys, balanceAdjustment(f.Tenant, b.Currency, f.NowUS).Key)
	}
	for _, s := range f.spans {
		for _, q := range append(slices.Clone(s.allowances()), monthlySpend(&s.standing)) {
			if q != nil {
				keys = append(keys, enforcer.AdjustmentOf(q, f.Tenant, s.standing.Calendar, s.startUS(f.NowUS)).Key)
			}
		}
	}
	return keys
}

// work returns the adjustments that differ from the stored ones.
func (f *figures) work(stored map[allocator.Key]allocator.Adjustment) ([]allocator.Adjustment, error) {
	f.stored, f.shortUS = stored, map[string]int64{}
	for i := range f.spans {
		if s := &f.spans[i]; !s.isOver(f.NowUS) {
			if err := cmp.Or(f.findFreeUnits(s), f.addSpendLimit(s)); err != nil {
				return nil, err
			}
		}
	}
	for i := range f.Balances {
		if err := f.addBalance(&f.Balances[i]); err != nil {
			return nil, err
		}
	}
	for i := range f.spans {
		if s := &f.spans[i]; !s.isOver(f.NowUS) {
			f.addAllowances(s)
		}
	}
	return slices.DeleteFunc(f.out, func(a allocator.Adjustment) bool {
		old, isStored := stored[a.Key]
		if !isStored {
			return a.Extra == 0 && a.Counted == 0 && len(a.Later) == 0 && grantedIn(&a) <= 0
		}
		return a.Extra == old.Extra && a.Counted == old.Counted && a.Reached == old.Reached && a.Lately == old.Lately && slices.Equal(a.Later, old.Later) &&
			a.Limit.Size == old.Limit.Size && a.Limit.Floor == old.Limit.Floor && a.Limit.ExpiresUS == old.Limit.ExpiresUS
	}), nil
}

// grantedIn returns the sum of the grants that a balance's adjustment takes in. It is negative for other adjustments.
func grantedIn(a *allocator.Adjustment) int64 {
	return a.Limit.Size - allocator.BalanceLimit(0, 0).Size
}

// set gives a key an Extra from a time on. Calls for one key come in the order of time.
func (f *figures) set(a allocator.Adjustment, fromUS, extra int64) {
	i := slices.IndexFunc(f.out, func(b allocator.Adjustment) bool { return b.Key == a.Key })
	if i < 0 {
		a.Extra = extra
		f.out = append(f.out, a)
	} else if b := &f.out[i]; extra != b.ExtraAt(fromUS) {
		b.Later = append(b.Later, allocator.LaterExtra{FromUS: fromUS, Extra: extra})
	}
}

// units is a number of units as a ceiling counts them.
func units(n uint64) int64 { return int64(min(n, 2*schemas.MaxQuantity)) }

func (f *figures) allowanceAdjustment(s *span, q *rules.Quota) allocator.Adjustment {
	a := enforcer.AdjustmentOf(q, f.Tenant, s.standing.Calendar, s.startUS(f.NowUS))
	a.Counted = units(f.months[s.month].Gate[q.Meter].Ceil())
	return a
}

// findFreeUnits starts from what the books have left, of which events and imports may have used some.
func (f *figures) findFreeUnits(s *span) (err error) {
	if len(s.allowances()) == 0 {
		return nil
	}
	month := &f.months[s.month]
	if s.costless, err = price.FreeLeft(month.Parts, month.Days, s.part); err != nil {
		return err
	}
	s.free = make([]schemas.Quantity, len(s.costless))
	for _, q := range s.allowances() {
		a, free := f.allowanceAdjustment(s, q), units(s.costless[q.Charge].Whole)
		// A request that was made to pay because others held the last free units has taken those in the books. The
		// others still hold them, so they stay in the allowance, and the balance keeps their price back.
		if old, isStored := f.stored[a.Key]; s.From.UnixMicro() <= f.NowUS {
			allowed := int64(q.Size)
			if isStored {
				allowed = old.Limit.Size + old.ExtraAt(f.NowUS)
			}
			free = max(free, min(allowed-a.Counted, free+units(month.Gate[q.PaidMeter].Ceil())))
		}
		s.free[q.Charge] = schemas.Whole(uint64(free))
	}
	return nil
}

// addAllowances gives gateways the free units. Those that the books would charge for end when the balance cannot pay for them.
func (f *figures) addAllowances(s *span) {
	for _, q := range s.allowances() {
		a := f.allowanceAdjustment(s, q)
		extra := func(free []schemas.Quantity) int64 { return a.Counted + units(free[q.Charge].Whole) - int64(q.Size) }
		shortUS, runsShort := f.shortUS[s.Price.Currency]
		if !runsShort || shortUS > s.startUS(f.NowUS) {
			f.set(a, s.From.UnixMicro(), extra(s.free))
		}
		if runsShort && shortUS < s.To.UnixMicro() {
			f.set(a, max(shortUS, s.From.UnixMicro()), extra(s.costless))
		}
	}
}

// addSpendLimit replaces the gate's count of the month with what the books say that it has cost.
func (f *figures) addSpendLimit(s *span) error {
	q := monthlySpend(&s.standing)
	if q == nil {
		return nil
	}
	month, currency := &f.months[s.month], s.standing.Tariff.Currency
	outlook := price.Outlook{Parts: month.Parts, Days: month.Days, Open: map[int][]schemas.Quantity{}, Ahead: s.month > 0}
	for _, other := range f.spans {
		if other.month == s.month && other.part <= s.part {
			outlook.Open[other.part] = nil
			if other.isOver(f.NowUS) {
				f.dueAt(f.NowUS + recheckUS)
			}
		}
	}
	// Gateways charge a spend limit for included units too, so it gets room for those on top.
	var freeTicks int64
	if rates := s.standing.Tariff.Rates; len(outlook.Open) == 1 && len(rates) == len(s.Price.Charges) {
		free, err := price.FreeLeft(month.Parts, month.Days, s.part)
		if err != nil {
			return err
		}
		if freeTicks = surelyFree(rates, free); freeTicks > 0 {
			outlook.Open[s.part] = free
		}
	}
	margin, err := price.MarginOf(currency, []price.Outlook{outlook})
	if err != nil {
		return err
	}
	a := enforcer.AdjustmentOf(q, f.Tenant, s.standing.Calendar, s.startUS(f.NowUS))
	a.Counted = int64(price.Ticks(month.Gate[schemas.MeterSpend]))
	f.set(a, s.From.UnixMicro(), a.Counted+freeTicks+margin.Room(int64(q.Size)-int64(price.Ticks(month.Cost[currency])))-int64(q.Size))
	return nil
}

// surelyFree returns the ticks that gateways can charge before any of it costs money, whichever charges it is for.
func surelyFree(rates []price.Rate, free []schemas.Quantity) int64 {
	var worth []uint64
	for i := range rates {
		if r := &rates[i]; len(r.Event) == 0 && !r.PerUnit.IsZero() {
			worth = append(worth, r.Cost(schemas.Whole(free[i].Whole)))
		}
	}
	if len(worth) == 0 {
		return 0
	}
	return int64(slices.Min(worth))
}

// addBalance gives the gate's count as much room past the books' records as the balance can pay for, now and at each later change.
func (f *figures) addBalance(b *billing.Balance) error {
	a := balanceAdjustment(f.Tenant, b.Currency, f.NowUS)
	a.Counted = int64(price.Ticks(b.Gate))
	times := []int64{f.NowUS}
	for _, g := range b.Grants {
		if g.EndUS() > f.NowUS && g.EndUS() < math.MaxInt64 && !g.Unused.IsZero() {
			times = append(times, g.EndUS())
			f.dueAt(g.EndUS())
		}
	}
	for _, s := range f.spans {
		times = append(times, max(s.From.UnixMicro()-inFlightUS, f.NowUS))
	}
	slices.Sort(times)
	available, open := b.AvailableTicks()-f.heldForLastMonth(b.Currency), -1
	var margin price.Margin
	for _, atUS := range slices.Compact(times) {
		// The margin changes only when another span opens.
		if n := f.spansOpenAt(atUS); n != open {
			var err error
			if margin, err = price.MarginOf(b.Currency, f.outlooks(f.spans[:n])); err != nil {
				return err
			}
			open = n
		}
		room := margin.Room(available - expiredBy(b, f.NowUS, atUS))
		if atUS == f.NowUS {
			f.setStandby(&a, b, max(min(room, available), 0))
		}
		if _, known := f.shortUS[b.Currency]; room < 0 && !known {
			f.shortUS[b.Currency] = atUS
		}
		f.set(a, atUS, a.Counted+room)
	}
	return nil
}

func (f *figures) spansOpenAt(timeUS int64) int {
	n, _ := slices.BinarySearchFunc(f.spans, timeUS+inFlightUS+1, func(s span, us int64) int { return cmp.Compare(s.From.UnixMicro(), us) })
	return n
}

func (f *figures) outlooks(open []span) (outlooks []price.Outlook) {
	for m, month := range f.months {
		o := price.Outlook{Parts: month.Parts, Days: month.Days, Open: map[int][]schemas.Quantity{}, Ahead: m > 0}
		for _, s := range open {
			if s.month == m && s.Prepaid {
				if o.Open[s.part] = s.free; s.isOver(f.NowUS) {
					f.dueAt(f.NowUS + recheckUS)
				}
			}
		}
		if len(o.Open) > 0 {
			outlooks = append(outlooks, o)
		}
	}
	return outlooks
}

// heldForLastMonth is the most that last month's records can cost beyond the gate's rates, while some may be on their way.
func (f *figures) heldForLastMonth(currency string) int64 {
	startUS := f.Current.Account.From.UnixMicro()
	t := f.standingAt(startUS - 1).Tariff
	if f.completeUS >= startUS || t == nil || t.Balance == nil || t.Currency != currency {
		return 0
	}
	held := price.WidestMargin(t.Rates)
	if held > 0 {
		f.dueAt(f.NowUS + recheckUS)
	}
	return held
}

// expiredBy returns what expires of a balance after nowUS and up to a time, if no more is used.
func expiredBy(b *billing.Balance, nowUS, timeUS int64) int64 {
	var unused schemas.Quantity
	for _, g := range b.Grants {
		if g.RevokedAt.IsZero() && nowUS < g.EndUS() && g.EndUS() <= timeUS {
			unused = unused.Plus(g.Unused)
		}
	}
	return int64(price.Ticks(unused))
}

// setStandby sets what a balance's standby is a part of, which is its room when the last top-up was first seen.
func (f *figures) setStandby(a *allocator.Adjustment, b *billing.Balance, room int64) {
	funds := rules.Funds{Granted: int64(price.Ticks(b.Granted))}
	if t := f.now.Tariff; t != nil && t.Balance != nil && t.Currency == b.Currency && funds.Granted > 0 {
		if known := f.now.Funds; known != nil && known.Granted >= funds.Granted {
			funds.Reached = min(known.Reached, funds.Granted)
		} else {
			funds.Reached, f.funds = room, &funds
		}
	}
	old := f.stored[a.Key]
	a.Limit, a.Reached = allocator.BalanceLimit(funds.Granted, funds.Reached), max(funds.Reached, old.Reached)
	a.Lately, a.LatelyFromUS = max(funds.Reached, old.Lately), old.LatelyFromUS
	if f.NowUS-old.LatelyFromUS > forgetTopUpUS {
		a.Reached, a.Lately, a.LatelyFromUS = a.Lately, funds.Reached, f.NowUS
	}
	if a.Reached > funds.Reached {
		f.dueAt(a.LatelyFromUS + forgetTopUpUS + 1)
	}
}
