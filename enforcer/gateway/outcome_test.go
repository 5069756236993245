package gateway_test

import (
	"errors"
	"log/slog"
	"net/http"
	"net/netip"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// The tests in deploy take outcomes from the proxies themselves. These move the clock, and lose and repeat outcomes.

const metersInHeader = "services: {s: {routes: [{api: /, meters: {tokens: {header: X-Tokens}}}]}}\n"

// stream is a book that numbers and dates its records, as a producer does.
type stream struct {
	book
	elapsed atomic.Int64
	seq     atomic.Uint64
}

func (s *stream) now() time.Time {
	return time.Date(2026, 3, 1, 12, 0, 0, 0, time.UTC).Add(time.Duration(s.elapsed.Load()))
}

func (s *stream) Append(r *schemas.Record, decided time.Time) error {
	r.Stream, r.Seq, r.TimeUS, r.DurationUS = "0123456789abcdef", s.seq.Add(1), s.now().UnixMicro(), uint64(s.now().Sub(decided).Microseconds())
	return s.book.Append(r, decided)
}

// proxied is a gateway that is asked by a proxy which logs outcomes.
type proxied struct {
	*gateway.Gateway
	*stream
	t        testing.TB
	enforcer *enforcer.Enforcer
	checker  *gateway.Checker
}

func newProxied(t testing.TB, text string) *proxied {
	p := &proxied{t: t, stream: new(stream), enforcer: newEnforcer(forwardTrust + text)}
	p.Gateway = gateway.New(p.enforcer, p.stream, gateway.Options{Now: p.now, Log: slog.New(slog.DiscardHandler)})
	p.OpenChannel(gateway.Syslog, func() error { return nil })
	p.checker = p.NewChecker()
	return p
}

func question(channel gateway.Channel) gateway.Question {
	return gateway.Question{
		Peer: netip.MustParseAddr("192.0.2.1"), Header: http.Header{"X-Api-Key": {"secret"}}, Method: "GET", Target: "/", Outcomes: channel,
	}
}

// ask checks the answer's status, and returns its token.
func (p *proxied) ask(status int) string {
	p.t.Helper()
	a := p.checker.Check(question(gateway.Syslog))
	if a.Status != status || (a.OutcomeToken != "") != (status == http.StatusOK) {
		p.t.Fatalf("want %d, got %d with the token %q: %s", status, a.Status, a.OutcomeToken, a.Body)
	}
	return a.OutcomeToken
}

func (p *proxied) amendments() (amendments []schemas.Record) {
	for _, r := range p.all() {
		if r.Kind == schemas.KindAmendment {
			amendments = append(amendments, r)
		}
	}
	return amendments
}

func (p *proxied) wantCounts(want gateway.OutcomeCounts) {
	p.t.Helper()
	if got := p.OutcomeCounts(); got != want {
		p.t.Errorf("the counts are %+v, want %+v", got, want)
	}
}

func served(token, tokens string) gateway.LoggedOutcome {
	return gateway.LoggedOutcome{Token: token, Status: http.StatusOK, Bytes: 5, Header: http.Header{"X-Tokens": {tokens}}}
}

func TestARepeatedOutcomeMakesOneAmendment(t *testing.T) {
	p := newProxied(t, roomy)
	token := p.ask(200)
	if p.Amend(served(p.all()[0].RequestID, "")) || p.Amend(served("", "")) {
		t.Error("an outcome was taken without its token")
	}
	var repeats conc.WaitGroup
	for range 20 {
		repeats.Go(func() { p.Amend(served(token, "")) })
	}
	repeats.Wait()
	if got := p.amendments(); len(got) != 1 || !got[0].Billable() || p.all()[0].Billable() {
		t.Errorf("the records are %+v", p.all())
	}
}

func TestAnOverdueRequestFreesItsSlotAndIsStillBilledAndLimited(t *testing.T) {
	p := newProxied(t, metersInHeader+keyed("credential: {concurrency: 1}, tenant: {meter: tokens, ceiling: 15, per: month}"))
	long := p.ask(200)
	p.elapsed.Add(int64(gateway.OverdueAfter - time.Second))
	p.ask(429)
	p.elapsed.Add(int64(time.Second))
	short := p.ask(200)
	p.wantCounts(gateway.OutcomeCounts{Awaited: 2, Overdue: 1, OverdueInARow: 1})

	p.elapsed.Add(int64(time.Minute))
	p.Amend(served(long, "6"))
	p.ask(429) // its slot was not freed a second time
	p.Amend(served(short, "3"))
	p.Amend(served(p.ask(200), "1"))
	p.ask(429)
	request, late := p.all()[0], p.amendments()[0]
	if !late.Billable() || late.Meters["tokens"] != schemas.Whole(6) || late.AmendsSeq != request.Seq || late.TimeUS-int64(late.DurationUS) != request.TimeUS {
		t.Errorf("the request %+v has the amendment %+v", request, late)
	}
	p.wantCounts(gateway.OutcomeCounts{Received: 3})
}

func TestAnOutcomeThatNeverComesIsCountedAndNotBilled(t *testing.T) {
	p := newProxied(t, roomy)
	token := p.ask(200)
	p.elapsed.Add(int64(gateway.LostAfter))
	if p.ExpireOutcomes(); p.Amend(served(token, "")) || len(p.all()) != 1 || p.all()[0].Billable() {
		t.Errorf("the records are %+v", p.all())
	}
	p.wantCounts(gateway.OutcomeCounts{Lost: 1, OverdueInARow: 1})
}

func TestAFailingSpoolLeaksNoSlot(t *testing.T) {
	p := newProxied(t, keyed("tenant: {concurrency: 1}"))
	token := p.ask(200)
	p.failing.Store(true)
	p.Amend(served(token, ""))
	p.ask(503)
	p.failing.Store(false)
	p.ask(200)
	p.wantCounts(gateway.OutcomeCounts{Awaited: 1, Received: 1, Lost: 1})
}

func TestAnOutcomeIsBilledByTheRulesOfItsDecision(t *testing.T) {
	p := newProxied(t, metersInHeader+strings.Replace(roomy, "tier: paid", "tier: paid, billable: 2xx", 1))
	notFound := served(p.ask(200), "4")
	notFound.Status = http.StatusNotFound
	p.enforcer.SetSnapshot(newEnforcer(forwardTrust + roomy).Snapshot())
	p.Amend(notFound)
	if got := p.amendments()[0]; got.Billable() || got.Meters["tokens"] != schemas.Whole(4) {
		t.Errorf("the amendment is %+v", got)
	}
}

func TestOnlyAnOutcomeThatReachedItsServiceCanBeBilledLater(t *testing.T) {
	p := newProxied(t, metersInHeader+strings.Replace(roomy, "tier: paid", "tier: paid, billable: 2xx", 1))
	for i, undelivered := range []bool{false, true} {
		notFound := served(p.ask(200), "4")
		notFound.Status, notFound.Undelivered = http.StatusNotFound, undelivered
		p.Amend(notFound)
		if _, marked := p.amendments()[i].Meters[schemas.MeterUnbilledStatus]; marked == undelivered {
			t.Errorf("the amendment is %+v", p.amendments()[i])
		}
	}
}

// outcomeAtSecondTry is a Recorder whose gateway gets an outcome between two tries of one decision.
type outcomeAtSecondTry struct {
	*stream
	reads atomic.Int64
	amend func()
}

func (o *outcomeAtSecondTry) Admit() bool {
	o.reads.Store(0)
	return true
}

func (o *outcomeAtSecondTry) now() time.Time {
	if o.reads.Add(1) == 2 && o.amend != nil {
		o.amend()
	}
	return o.stream.now()
}

func TestARequestWaitsForTheSlotOfOneWhoseOutcomeIsOnItsWay(t *testing.T) {
	p := newProxied(t, keyed("credential: {rate: 2, per: 1h}, tenant: {concurrency: 1}"))
	recorder := &outcomeAtSecondTry{stream: p.stream}
	p.Gateway = gateway.New(p.enforcer, recorder, gateway.Options{Now: recorder.now})
	p.OpenChannel(gateway.Syslog, func() error { return nil })
	p.checker = p.NewChecker()
	first := p.ask(200)
	recorder.reads.Store(2)
	recorder.amend = func() { p.Amend(served(first, "")) }
	p.ask(200) // the try that was refused has spent nothing of the rate
	for outcome, count := range p.Decisions() {
		if outcome.Verdict != schemas.Allow && count > 0 {
			t.Errorf("%d decisions were %+v", count, outcome)
		}
	}
}

func TestOutcomesThatCannotArriveAreRefused(t *testing.T) {
	p := newProxied(t, roomy)
	wantRefusal := func(mention string) {
		t.Helper()
		a := p.checker.Check(question(gateway.LogFile))
		if fault := p.ProxyState().Fault; a.Status != 500 || !strings.Contains(string(a.Body), mention) || !strings.Contains(fault.Error(), mention) || len(p.all()) > 0 {
			t.Errorf("got %d %s, the fault %v and the records %+v", a.Status, a.Body, fault, p.all())
		}
	}
	wantRefusal("--outcome-log")
	p.OpenChannel(gateway.LogFile, func() error { return errors.New("permission denied") })
	wantRefusal("permission denied")

	p.enforcer.SetSnapshot(snapshotWithEnforcementOff(forwardTrust + roomy))
	if a := p.checker.Check(question(gateway.LogFile)); a.Status != 200 || a.OutcomeToken != "" || !p.all()[0].Billable() {
		t.Errorf("with enforcement off, got %+v and the records %+v", a, p.all())
	}
}

func TestAGatewayKnowsWhileSomeProxyLogsNoOutcomes(t *testing.T) {
	p := newProxied(t, roomy)
	for i, step := range []struct {
		after   time.Duration
		channel gateway.Channel
		want    rules.Sight
	}{
		{0, gateway.Syslog, rules.SeesOutcome},
		{0, "", rules.SeesNothing},
		{9 * time.Second, gateway.Syslog, rules.SeesNothing},
		{time.Second, gateway.Syslog, rules.SeesOutcome},
		{0, "", rules.SeesNothing},
	} {
		p.elapsed.Add(int64(step.after))
		if p.checker.Check(question(step.channel)); p.ProxyState().Sight != step.want {
			t.Errorf("after step %d the state is %+v", i, p.ProxyState())
		}
	}
	if p.elapsed.Add(int64(time.Hour)); p.ProxyState().Sight != rules.SeesNothing {
		t.Error("a quiet proxy was taken to have a new snippet")
	}
}

func TestAFullTableGivesUpOnlyOnOverdueRequests(t *testing.T) {
	const most = 100_000
	p := newProxied(t, roomy)
	earlier := make([]gateway.Awaited, most)
	for i := range earlier {
		earlier[i].Token, earlier[i].Request.TimeUS = strconv.Itoa(i), p.now().UnixMicro()
	}
	p.TakeOver(earlier)
	p.ask(503)
	p.elapsed.Add(int64(gateway.OverdueAfter))
	p.ask(200)
	p.wantCounts(gateway.OutcomeCounts{Awaited: most, Overdue: most - 1, Lost: 1, OverdueInARow: most})
	if p.Amend(served("0", "")) || !p.Amend(served("1", "")) {
		t.Error("another than the oldest was given up on")
	}
}

// BenchmarkOutcome is the gateway's own work on a question and its outcome, with a slot and a meter: no spool and no socket.
func BenchmarkOutcome(b *testing.B) {
	e := newEnforcer(forwardTrust + metersInHeader + keyed("credential: {concurrency: 10}, tenant: {meter: tokens, ceiling: 1e14, per: month}"))
	g := gateway.New(e, noSpool{}, gateway.Options{})
	g.OpenChannel(gateway.Syslog, func() error { return nil })
	checker, q, outcome := g.NewChecker(), question(gateway.Syslog), served("", "12")
	b.ReportAllocs()
	for b.Loop() {
		if outcome.Token = checker.Check(q).OutcomeToken; !g.Amend(outcome) {
			b.Fatal("the outcome was not awaited")
		}
	}
}
