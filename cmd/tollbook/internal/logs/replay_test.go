package logs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/big"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/schemas"
)

func (p *pipeline) replay(config string, logs ...string) *Result {
	p.t.Helper()
	result, err := p.Replay(p.t.Context(), files(logs...), p.apply(config), ReplayOptions{})
	must(p.t, err)
	addsUp(p.t, result)
	total := p.totals()
	if got := (Billable{total.Billable.Requests, total.Billable.Units, total.Billable.Bytes}); got != result.Billable ||
		total.Allow != result.Verdicts.Allow || total.Deny != result.Verdicts.Deny {
		p.t.Errorf("the books hold %+v, but the result is %+v", total, result)
	}
	return result
}

func TestReplayRealLogWithNoLimits(t *testing.T) {
	t.Parallel()
	log := realLog(t)
	r := start(t).replay(noLimits, log)
	if r.Lines != 10_000 || r.Verdicts.Allow != 10_000 || r.Tenants != 1753 || r.Billable != (Billable{9995, 9995, 2_747_281_133}) {
		t.Errorf("%+v", r)
	}
}

// referenceBucket is a token bucket in exact fractions, which shares nothing with the enforcer.
type referenceBucket struct {
	level big.Rat
	at    time.Time
}

type referenceLimit struct {
	rate, perSeconds, burst int64
	buckets                 map[string]*referenceBucket
}

func (l *referenceLimit) level(key string, now time.Time) *big.Rat {
	full, b := big.NewRat(l.burst, 1), l.buckets[key]
	if b == nil {
		b = &referenceBucket{at: now}
		b.level.Set(full)
		l.buckets[key] = b
	}
	if b.level.Add(&b.level, big.NewRat(l.rate*(now.Unix()-b.at.Unix()), l.perSeconds)).Cmp(full) > 0 {
		b.level.Set(full)
	}
	b.at = now
	return &b.level
}

const referenceConfig = `
anonymous: {plan: free}
plans:
  free:
    tier: free
    limits:
      credential: {rate: 1, per: 3s, burst: 4}
      application: {rate: 20, per: 1h}
      tenant: {ceiling: 60, per: day}
services: {web: {routes: [{api: /blog/, cost: 3}, {api: /}]}}
rules:
  blog: {scope: {service: web, api: /blog/}, limit: {rate: 7, per: 1m, burst: 30}, mode: ENFORCE}`

var referenceLine = regexp.MustCompile(`(?m)^(\S+) .*?\[(.*?)\] "\S+ (\S+) .*?" (\d+) (\S+)`)

// reference decides a log under referenceConfig. For each request in time order
// it returns what the record must say, and which scopes refuse it.
func reference(t *testing.T, log string) (want []string, refusing [][]schemas.Scope) {
	type request struct {
		at     time.Time
		fields []string
	}
	var requests []request
	for _, m := range referenceLine.FindAllStringSubmatch(log, -1) {
		at, err := time.Parse("02/Jan/2006:15:04:05 -0700", m[2])
		must(t, err)
		requests = append(requests, request{at, m})
	}
	slices.SortStableFunc(requests, func(a, b request) int { return a.at.Compare(b.at) })
	credential := referenceLimit{1, 3, 4, map[string]*referenceBucket{}}
	application := referenceLimit{20, 3600, 20, map[string]*referenceBucket{}}
	blog := referenceLimit{7, 60, 30, map[string]*referenceBucket{}}
	days := map[string]*big.Rat{}
	for _, r := range requests {
		client, cost := r.fields[1], big.NewRat(1, 1)
		day := client + r.at.UTC().Format(" 2006-01-02")
		days[day] = cmp.Or(days[day], big.NewRat(60, 1))
		levels := map[schemas.Scope]*big.Rat{
			schemas.ScopeCredential: credential.level(client, r.at), schemas.ScopeApplication: application.level(client, r.at), schemas.ScopeTenant: days[day],
		}
		if path, _, _ := strings.Cut(r.fields[3], "?"); strings.HasPrefix(path, "/blog/") || path == "/blog" {
			cost, levels[schemas.ScopeRoute] = big.NewRat(3, 1), blog.level("", r.at)
		}
		var scopes []schemas.Scope
		for scope, level := range levels {
			if level.Cmp(cost) < 0 {
				scopes = append(scopes, scope)
			}
		}
		outcome := "deny 429 0"
		if len(scopes) == 0 {
			if r.fields[4] >= "500" { // a failed request takes nothing of the day's ceiling
				delete(levels, schemas.ScopeTenant)
			}
			for _, level := range levels {
				level.Sub(level, cost)
			}
			bytes, _ := strconv.Atoi(r.fields[5])
			outcome = fmt.Sprint("allow ", r.fields[4], " ", bytes)
		}
		want, refusing = append(want, fmt.Sprint(r.at.UnixMicro(), " ip:", client, " ", cost.Num(), " ", outcome)), append(refusing, scopes)
	}
	return want, refusing
}

func generatedLog() string {
	random := rand.New(rand.NewPCG(1, 2))
	var log strings.Builder
	for range 40 { // bursts, in no order, over two midnights
		at := time.Duration(random.IntN(40*3600)) * time.Second
		for range 100 {
			path := []string{"/", "/blog/post", "/about"}[random.IntN(3)]
			log.WriteString(line(at+time.Duration(random.IntN(60))*time.Second, fmt.Sprint("192.0.2.", random.IntN(6)), path, 200+300*(random.IntN(20)/19), random.IntN(1000)))
		}
	}
	return log.String()
}

func TestReplayEqualsAReferenceBucket(t *testing.T) {
	for name, content := range map[string]func(testing.TB) string{"real": realLog, "generated": func(testing.TB) string { return generatedLog() }} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			log := content(t)
			p := start(t)
			result := p.replay(referenceConfig, log)
			want, refusing := reference(t, log)
			records := p.records(result.Streams[0])
			if len(records) != len(want) || len(result.Refusals) != 4 {
				t.Fatalf("%d records for %d requests; refusals %+v", len(records), len(want), result.Refusals)
			}
			var admitted uint64
			for i, r := range records {
				got := fmt.Sprint(r.TimeUS, " ", r.Tenant, " ", r.Units, " ", r.Verdict, " ", r.Status, " ", r.Bytes)
				if got != want[i] || r.DurationUS != 0 || r.Verdict == schemas.Deny && !slices.Contains(refusing[i], r.Scope) {
					t.Fatalf("request %d is %s %s; want %s %s", i, got, r.Scope, want[i], refusing[i])
				}
				if r.Verdict == schemas.Allow {
					admitted += r.Units
				}
			}
			p.reportsTile(result, admitted)
		})
	}
}

func TestReplayRefusesUnknownCallersAndKeepsALogged429(t *testing.T) {
	t.Parallel()
	p := start(t)
	result := p.replay(`
plans: {team: {tier: paid}}
tenants: {contoso: {plan: team, applications: {web: {credentials: {office: {cidr: 192.0.2.0/28}}}}}}`,
		line(2*time.Second, "crawl.example.net", "/", 200, 5), line(time.Second, "203.0.113.9", "/", 200, 5)+line(0, "192.0.2.1", "/", 429, 5))
	var got []string
	for _, r := range p.records(result.Streams[0]) {
		got = append(got, fmt.Sprint(r.Verdict, r.Scope, " ", r.Status, r.Bytes))
	}
	if want := []string{"allow 429 5", "denyauth 401 0", "denyauth 401 0"}; !slices.Equal(got, want) {
		t.Errorf("got %q", got)
	}
}

func TestAReplayGivesBackWhatFailedAndNeedsNoBalance(t *testing.T) {
	t.Parallel()
	const config = `
anonymous: {plan: paid}
plans:
  paid:
    prepaid: true
    limits: {tenant: [{name: calls, ceiling: 3, per: day}, {name: tokens, ceiling: 9, per: day, meter: output_tokens}], credential: {spend: 1, per: hour}}
    price: {currency: USD, charges: [{name: Calls, unit: "0.40"}]}
services: {models: {routes: [{api: /, usage: openai}]}}`
	var log string
	for i, status := range []int{503, 500, 502, 200, 200, 200} {
		log += line(time.Duration(i)*time.Second, "192.0.2.1", "/", status, 5)
	}
	p := start(t)
	for _, nodes := range []int{1, 3} {
		result, err := p.Replay(t.Context(), files(log), p.apply(config), ReplayOptions{Nodes: nodes})
		must(t, err)
		if result.Verdicts.Allow != 5 || result.Verdicts.Deny != 1 {
			t.Errorf("%d nodes gave %+v, want all but the request that would pass the spend limit", nodes, result.Verdicts)
		}
	}
	if gate := p.totals().Billable.Gate; gate != nil {
		t.Errorf("the replays wrote the gate meters %v", gate)
	}
}

func TestEachHostNameIsACallerOfItsOwn(t *testing.T) {
	t.Parallel()
	p := start(t)
	result := p.replay(`{anonymous: {plan: free}, plans: {free: {limits: {credential: {rate: 1, per: 1h}}}}}`,
		line(0, "a.example.net", "/", 200, 5)+line(0, "b.example.net", "/", 200, 5)+line(0, "A.example.net", "/", 200, 5))
	if result.Tenants != 2 || result.Verdicts != (Verdicts{Allow: 2, Deny: 1}) {
		t.Errorf("%+v", result)
	}
}

func TestReplayStopsWithItsContext(t *testing.T) {
	t.Parallel()
	p := start(t)
	snapshot := p.apply(noLimits)
	for _, stopIn := range []Phase{Reading, Sorting, Recording, Verifying} {
		ctx, cancel := context.WithCancel(t.Context())
		_, err := p.Replay(ctx, files(traffic(0, 100)), snapshot, ReplayOptions{Progress: func(phase Phase, _, _ uint64) {
			if phase == stopIn {
				cancel()
			}
		}})
		cancel()
		if left, _ := os.ReadDir(p.opts.Dir); !errors.Is(err, context.Canceled) || len(left) > 0 {
			t.Errorf("stopped while %s: %v, leaving %v", stopIn, err, left)
		}
	}
}

func TestTheExampleShowsEveryScopeAndAShadowRule(t *testing.T) {
	t.Parallel()
	config, err := os.ReadFile("../../../../deploy/example/tollbook.yaml")
	must(t, err)
	log, err := os.ReadFile("../../../../deploy/example/access.log")
	must(t, err)
	p := start(t)
	result := p.replay(string(config), string(log))
	t.Logf("%+v", result)
	refused := map[string]bool{}
	for _, r := range p.records(result.Streams[0]) {
		refused[r.Tenant+" "+string(r.Scope)] = true
	}
	for _, promised := range []string{"contoso credential", "fabrikam application", "northwind tenant", "fabrikam route"} {
		if !refused[promised] {
			t.Errorf("the example's comments promise a refusal of %s", promised)
		}
	}
	if len(result.Shadow) != 1 || result.Exempt == 0 || result.SkippedLines != 0 || len(result.Warnings) != 0 {
		t.Errorf("%+v", result)
	}
}

// reportsTile checks that the counter reports cover the replay's time exactly,
// and that the counters saw what the records hold.
func (p *pipeline) reportsTile(result *Result, admitted uint64) {
	p.t.Helper()
	var from, to []int64
	must(p.t, p.books.Conn.QueryRow(p.t.Context(), `SELECT groupArray(from_us), groupArray(to_us)
		FROM (SELECT DISTINCT report, from_us, to_us FROM counter_reports ORDER BY report)`).Scan(&from, &to))
	if len(from) < 2 || !slices.Equal(append(from, result.ToUS), slices.Insert(to, 0, result.FromUS)) {
		p.t.Errorf("reports from %v to %v do not tile %d to %d", from, to, result.FromUS, result.ToUS)
	}
	var counted uint64
	must(p.t, p.books.Conn.QueryRow(p.t.Context(), `SELECT sum(admitted) FROM counts FINAL WHERE scope = 'credential'`).Scan(&counted))
	if counted != admitted {
		p.t.Errorf("the counters admitted %d units, and the records %d", counted, admitted)
	}
}

func TestFiveHundredNodesAdmitOfTheRealLogWhatOneDoes(t *testing.T) {
	t.Parallel()
	const limits = `
anonymous: {plan: free}
plans: {free: {limits: {credential: {rate: 10, per: 1m}, tenant: {ceiling: 150, per: day}}}}
rules: {all: {scope: {}, limit: {rate: 60, per: 1m, burst: 40}, mode: ENFORCE}}`
	log, p := realLog(t), start(t)
	one := start(t).replay(limits, log).Verdicts
	result, err := p.Replay(t.Context(), files(log), p.apply(limits), ReplayOptions{Nodes: 500})
	must(t, err)
	fleet := p.totals()
	t.Logf("one node admitted %d, and 500 admitted %d", one.Allow, fleet.Allow)
	if ratio := float64(fleet.Allow) / float64(one.Allow); ratio < 0.98 || ratio > 1.02 || one.Deny < 1000 || fleet.Allow != result.Verdicts.Allow {
		t.Errorf("one node gave %+v, and 500 gave %+v", one, fleet)
	}
}
