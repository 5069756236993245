package config_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
)

const hash = "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08"

const clean = `plans:
  team:
    limits:
      credential: {rate: 1000, per: 1s}
      application: {rate: 1000, per: 1s, burst: 5}
    price: {from: "2026-03-01", currency: USD, base: "49.00", charges: [{name: Calls, unit: "0.000015"}]}
tenants:
  "123":
    plan: team
    name: "Café 😀"
    applications:
      "no":
        credentials:
          "007": {key_sha256: ` + hash + `}
services:
  api:
    routes: [{api: GET /healthz, exempt: true}, {api: /}]
`

func mustParse(t *testing.T, name, text string) *rules.Config {
	t.Helper()
	cfg, _, err := config.Parse(name, []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return cfg
}

func problemsOf(t *testing.T, name, text string) *config.Error {
	t.Helper()
	cfg, _, err := config.Parse(name, []byte(text))
	invalid, ok := errors.AsType[*config.Error](err)
	if !ok || cfg != nil {
		t.Fatalf("got %+v, %v; want a *config.Error", cfg, err)
	}
	return invalid
}

func TestEveryKindOfKeyLoads(t *testing.T) {
	file, err := os.ReadFile("testdata/full.yaml")
	if err != nil {
		t.Fatal(err)
	}
	cfg, _, err := config.Parse("full.yaml", file)
	if err != nil {
		t.Fatal(err)
	}
	team, contoso := cfg.Plans["team"], cfg.Tenants["contoso"]
	got := fmt.Sprintln(cfg.ShadowFor, cfg.TrustedProxies, team.Limits.Tenant[1].Concurrency, team.Price[0].Base,
		team.Price[0].Charges[0].Tiers[1].Unit, contoso.Plan[0].Plan, contoso.Applications["web"].Credentials["office"].CIDR,
		*cfg.Services["directory"].Routes[1].Cost, cfg.Rules["dir-users-contoso"].Mode)
	if want := "10m [10.0.0.0/8] 100 49.00 0.0004 team 198.18.7.0/24 10 ENFORCE\n"; got != want {
		t.Errorf("got %swant %s", got, want)
	}
	asJSON, err := json.Marshal(cfg)
	if err != nil {
		t.Fatal(err)
	}
	if again := mustParse(t, "c.json", string(asJSON)); !reflect.DeepEqual(again, cfg) {
		t.Errorf("as JSON it reads\n%+v\nwant\n%+v", again, cfg)
	}
}

func TestOrdinaryVariantsGiveTheSameResult(t *testing.T) {
	want := mustParse(t, "c.yaml", clean)
	if got := want.Tenants["123"].Applications["no"].Credentials["007"].KeySHA256; got != hash {
		t.Fatalf("the clean file has hash %q", got)
	}
	utf16 := func(order unicode.Endianness) string {
		text, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(clean)
		if err != nil {
			t.Fatal(err)
		}
		return text
	}
	indented, err := json.MarshalIndent(want, "\t", "\t")
	if err != nil {
		t.Fatal(err)
	}
	asJSON := "\t" + string(indented)
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"BOM":              "\ufeff" + clean,
		"UTF-16LE":         utf16(unicode.LittleEndian),
		"UTF-16BE":         utf16(unicode.BigEndian),
		"CRLF":             edit("\n", "\r\n"),
		"document markers": "---\n" + clean + "...\n---\n# nothing\n",
		"merge key":        edit("credential: {", "credential: &base {burst: 0, ", "{rate: 1000, per: 1s, burst: 5}", "{burst: 5, <<: *base}"),
		"alias":            edit("  team:", "  &name team:", "plan: team", "plan: *name"),
		"quoted numbers":   edit("1000", `"1000"`, "true", `"true"`),
		"underscores":      edit("1000", "1_000"),
		"whole exponent":   edit("1000", "1e3", "burst: 5", "burst: 5.0"),
		"no quotes":        edit(`"`, ""),
		"small price":      edit(`"0.000015"`, "1.5e-05"),
		"upper-case hash":  edit(hash, strings.ToUpper(hash)),
		"yes":              edit("true", "Yes"),
		"empty values":     "anonymous:\nrules: {}\nshadow_for: ~\ntrusted_proxies: []\n" + edit("    limits:\n", "    tier:\n    limits:\n      tenant: null\n"),
		"lists of one":     edit("plan: team", "plan: [{plan: team}]", "{rate: 1000, per: 1s}", "[{rate: 1000, per: 1s}]"),
		"JSON with tabs":   asJSON,
		"JSON escaped":     "\ufeff" + strings.NewReplacer("😀", `\ud83d\ude00`, "/", `\/`, `"49.00"`, "49.00").Replace(asJSON),
	} {
		t.Run(name, func(t *testing.T) {
			if got := mustParse(t, "c.yaml", text); text == clean || !reflect.DeepEqual(got, want) {
				t.Errorf("got\n%+v\nwant\n%+v\nfrom\n%s", got, want, text)
			}
		})
	}
}

func TestAnEmptyTextInWhereIsAValue(t *testing.T) {
	cfg := mustParse(t, "c", `plans: {pro: {price: {currency: USD, charges: [{name: C, unit: "1", where: {gpu: "", zone: [eu, '']}}]}}}`)
	if got := fmt.Sprintf("%q", cfg.Plans["pro"].Price[0].Charges[0].Where); got != `map["gpu":[""] "zone":["eu" ""]]` {
		t.Errorf("where is %s", got)
	}
}

func TestAProblemNamesItsLineKeyAndCause(t *testing.T) {
	limit := func(text string) string { return "plans:\n  team:\n    limits:\n      tenant: " + text + "\n" }
	const at = "c:4: plans.team.limits.tenant"
	for _, c := range []struct{ name, text, want string }{
		{"unknown key", limit("{rate: 5, per: 1s, brust: 9}"), at + `: unknown key "brust" (did you mean "burst"?); the keys here are name, rate, ceiling,`},
		{"unknown top key", "plan:\n  a:\nanonymous: {plan: a}\n", `c:1: unknown key "plan" (did you mean "plans"?)`},
		{"key in other style", "shadowFor: 1m\n", `c:1: unknown key "shadowFor" (did you mean "shadow_for"?)`},
		{"duplicate", "plans:\n  a:\n  b:\n  a:\n", `c:4: plans: "a" is given twice, first on line 2`},
		{"duplicate in JSON", "{\"plans\": {\n\"a\": {},\n\"a\": {}}}", `c:3: plans: "a" is given twice, first on line 2`},
		{"word for number", limit("{rate: fast, per: 1s}"), at + `.rate: expected a whole number, such as 100, found "fast"`},
		{"list for number", limit("{rate: [1], per: 1s}"), at + `.rate: expected a whole number, found a list`},
		{"list for names", "plans: [a]\n", `c:1: plans: expected names`},
		{"value for keys", limit("100"), at + `: expected keys, each with a colon and a value, found a single value; the keys here are name, rate`},
		{"comma in flow", limit("{rate: 1,000,000, per: 1s}"), at + `.rate: inside { } a comma ends the value, so 1,000 is not one number`},
		{"comma in block", limit("\n        rate: 1,000\n        per: 1s"), `c:5: plans.team.limits.tenant.rate: "1,000" has a separator`},
		{"point for thousands", limit("{rate: 1.000, per: 1s}"), at + `.rate: "1.000" has a separator`},
		{"octal", limit("{rate: 010, per: 1s}"), at + `.rate: 010 has a leading zero`},
		{"fraction", limit("{rate: 1e-3, per: 1s}"), at + `.rate: 1e-3 is not a whole number`},
		{"huge", limit("{rate: 21000000000000000000, per: 1s}"), at + `.rate: 21000000000000000000 is too large`},
		{"no space in flow", limit("{rate:5, per: 1s}"), at + `: unknown key "rate:5" (put a space after the colon)`},
		{"no space in block", "plans:\n  a:\n    tier:paid\n    limits:\n", `c:3: not valid YAML: mapping values are not allowed in this context; put a space`},
		{"validation", limit("{ceiling: 5, per: week}"), at + `.per: a ceiling is per hour, day or month`},
		{"validation in a list", limit("\n        - {rate: 1, per: 1s}\n        - {name: b, rate: 1}"), `c:6: plans.team.limits.tenant.1.per: a rate needs a period`},
		{"unknown plan", "plans:\n  a:\ntenants:\n  x.y:\n    plan: b\n", `c:5: tenants."x.y".plan: `},
		{"commitment with no date", "plans: {a: {price: {currency: USD}}}\ntenants:\n  t: {plan: a, contract: {commit: {amount: 5, months: 1}}}\n", `c:3: tenants.t.contract.commit: a commitment takes amount, from and months`},
		{"one wave", "shadow_for: 1m\nrollout:\n  waves: [[eu, us]]\n", `c:3: rollout.waves: a rollout takes 2 to 16 waves, not 1`},
		{"region twice", "rollout:\n  waves:\n    - eu\n    - - us\n      - eu\n", `c:5: rollout.waves.1.1: region "eu" is in wave 1 already`},
		{"empty wave", "rollout:\n  waves:\n    - eu\n    - []\n", `c:4: rollout.waves.1: a wave takes 1 to 100 regions`},
		{"wave of all", "rollout:\n  waves:\n    - eu\n    - '*'\n", `c:4: rollout.waves.1: a wave names its regions`},
		{"no time for waves", "rollout:\n  waves: [eu, us]\n  duration: 0s\n", `c:3: rollout.duration: a rollout takes from 1s to 7d`},
		{"no jump", "rollout:\n  waves: [eu, us]\n  refusal_jump_percent: 0\n", `c:3: rollout.refusal_jump_percent: 0 is out of range`},
		{"bad date", "plans: {a: }\ntenants:\n  x: {plan: a, starts: 01/02/2026}\n", `c:3: tenants.x.starts: "01/02/2026" is not a date`},
		{"empty item", "trusted_proxies:\n  - 10.0.0.0/8\n  -\n", `c:3: trusted_proxies.1: this item of the list is empty`},
		{"tag", "shadow_for: !ENV X\n", `c:1: shadow_for: YAML tags such as !ENV are not supported`},
		{"second document", "plans: {}\n---\ntenants: {}\n", `c:2: a second YAML document starts here`},
		{"tab", "plans:\n  a:\n\ttier: paid\n", `c:3: this line is indented with a tab`},
		{"curly quotes", "plans:\n  a:\n    tier: “paid”\n", `c:3: plans.a.tier: curly quotes`},
		{"no-break space", "plans:\n\u00a0\u00a0a:\n", `c:2: there is a no-break space`},
		{"bare star", "rules:\n  r:\n    scope: {tenant: *}\n", `c:3: a bare * starts an alias`},
		{"wildcard in flow", "services:\n  s:\n    routes:\n      - {api: /}\n      - {api: GET /u/{id}}\n", `c:5: not valid YAML: did not find expected ',' or '}'; close the bracket, and put quotes`},
		{"indentation", "plans:\n  a:\n    tier: paid\n  b:\n    tier: free\n   limits: {}\n", `c:6: not valid YAML`},
		{"Markdown fence", "```yaml\nplans: {}\n```\n", `c:1: the file starts with a Markdown fence`},
		{"Latin-1", "plans:\n  caf\xe9:\n", `c:2: this is not UTF-8 text`},
		{"empty", "", `c: the file has no settings`},
		{"only comments", "# plans\n---\n", `c: the file has no settings`},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := problemsOf(t, "c", c.text); len(got.Problems) != 1 || !strings.HasPrefix(got.Error(), c.want) {
				t.Errorf("got\n%v\nwant one problem, starting\n%s", got, c.want)
			}
		})
	}
}

func TestBrokenJSONIsExplainedAsJSON(t *testing.T) {
	for text, want := range map[string]string{
		"{\n\"plans\": {},\n}":       "c.json:3: JSON allows no comma before }",
		"{\n// plans\n}":             "c.json:2: JSON has no comments",
		"{\n“plans”: {}}":            "c.json:2: curly quotes",
		"{\n\"plans\": {}\n\"a\":1}": "c.json:3: not valid JSON",
	} {
		if got := problemsOf(t, "c.json", text).Error(); !strings.HasPrefix(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAllProblemsAreListedInOrderUpToABound(t *testing.T) {
	var lines []int
	for _, p := range problemsOf(t, "c", "plans:\n  a: {tier: gold}\n  b: {teir: paid}\n  c: {billable: [6xx]}\nshadow_for: soon\n").Problems {
		lines = append(lines, p.Line)
	}
	if !reflect.DeepEqual(lines, []int{2, 3, 4, 5}) {
		t.Errorf("problems are on lines %v", lines)
	}
	for _, entry := range []string{"{teir: paid}", "{tier: gold}"} {
		text := "plans:\n"
		for i := range 500 {
			text += fmt.Sprintf("  p%d: %s\n", i, entry)
		}
		if got := problemsOf(t, "c", text); len(got.Problems) != 50 || !got.More {
			t.Errorf("%s: %d problems, more = %v", entry, len(got.Problems), got.More)
		}
	}
}

func TestAMisplacedKeyIsNotEchoed(t *testing.T) {
	for _, credential := range []string{"sk_live_secret", "{key: sk_live_secret}", "{key_sha256: sk_live_secret}"} {
		text := strings.Replace(clean, "{key_sha256: "+hash+"}", credential, 1)
		if got := problemsOf(t, "c", text).Error(); strings.Contains(got, "secret") || !strings.Contains(got, "key_sha256") {
			t.Errorf("got %s", got)
		}
	}
}

func TestInputPastALimitIsRefused(t *testing.T) {
	merges := "plans:\n  p0: &p0 {tier: free}\n"
	for i := 1; i < 12; i++ {
		merges += fmt.Sprintf("  p%d: &p%[1]d {<<: [%s]}\n", i, strings.Repeat(fmt.Sprintf("*p%d,", i-1), 9))
	}
	for name, c := range map[string]struct{ text, want string }{
		"size":        {strings.Repeat("#", config.MaxBytes+1), "limit of 8 MiB"},
		"tiny values": {"a: [" + strings.Repeat("1,", config.MaxValues+1), "lines or values"},
		"tiny lists":  {strings.Repeat("- - a\n", config.MaxValues/2+1), "lines or values"},
		"merge bomb":  {merges, "with its aliases expanded"},
		"text bomb":   {"plans: {a: {billable: [&s " + strings.Repeat("x", 100_000) + strings.Repeat(", *s", 1000) + "]}}", "with its aliases expanded"},
		"merge cycle": {"plans: &p {<<: *p}", "into itself"},
		"nesting":     {strings.Repeat("[", 20_000), "max depth"},
	} {
		if got := problemsOf(t, "c", c.text).Error(); !strings.Contains(got, c.want) {
			t.Errorf("%s: got %.300s", name, got)
		}
	}
}

func TestTheManualsExamplesLoadWithoutWarnings(t *testing.T) {
	manual, err := os.ReadFile("../../../docs/reference/config.md")
	if err != nil {
		t.Fatal(err)
	}
	examples := regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllSubmatch(manual, -1)
	if len(examples) == 0 {
		t.Fatal("the manual has no example")
	}
	for _, example := range examples {
		if _, warnings, err := config.Parse("example", example[1]); err != nil || len(warnings) > 0 {
			t.Errorf("%v %v in\n%s", err, warnings, example[1])
		}
	}
}

func TestNoEventRouteOrLimitCanNameAGateMeter(t *testing.T) {
	for _, text := range []string{
		`events: {job: {meters: {"gate:spend": {json: n}}}}`,
		`services: {s: {routes: [{api: /, meters: {"gate:balance:USD": {header: X-N}}}]}}`,
		`plans: {p: {limits: {tenant: {ceiling: 1, per: day, meter: "gate:spend"}}}}`,
	} {
		if _, _, err := config.Parse("c", []byte(text)); err == nil || !strings.Contains(err.Error(), `"gate:`) {
			t.Errorf("%s gave %v", text, err)
		}
	}
}

func TestASpendLimitIsAnAmountAndNeedsAPrice(t *testing.T) {
	cfg, warnings, err := config.Parse("c", []byte("anonymous: {plan: a}\nplans: {a: {}}\ntenants: {t: {plan: a, override: {tenant: {spend: 1_500, per: month}}}}\n"))
	if err != nil || cfg.Tenants["t"].Override.Tenant[0].Spend != "1500" || !strings.Contains(fmt.Sprint(warnings), "the plan has no price") {
		t.Errorf("got %+v with %v, %v", cfg, warnings, err)
	}
}

func TestWarningsNameWhatWillNotDoWhatWasMeant(t *testing.T) {
	_, warnings, err := config.Parse("c", []byte("plans:\n  a:\n    limits: {tenant: {rate: 1, per: 1s, meter: m}}\n  b:\n    limits: {tenant: {rate: 2, per: 1s, meter: m}}\n"))
	want := "[c: there is no credential and no anonymous plan, so every request gets 401; add one or the other " +
		"c:3: plans.a.limits.tenant.meter: no route has this meter, so the limit applies to nothing; list it in a route's meters]"
	if got := fmt.Sprint(warnings); err != nil || got != want {
		t.Errorf("got %s, %v", got, err)
	}
}

func TestAFileCannotSwitchEnforcementOff(t *testing.T) {
	if _, _, err := config.Parse("c", []byte("enforce_off: true\n")); err == nil || !strings.Contains(err.Error(), "enforce_off") {
		t.Errorf("got %v", err)
	}
}
