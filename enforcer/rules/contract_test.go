package rules

import (
	"encoding/json"
	"strings"
	"testing"
	"time"
)

const contractPlans = `"plans":{"free":{},"eu":{"price":{"currency":"EUR"}},"p":{"prepaid":true,"price":{"currency":"USD","charges":[
	{"name":"Out","code":"OUT","unit":"2"},{"name":"Tiered","code":"T","model":"volume","tiers":[{"unit":"1"}]}]}}}`

func TestAContractThatCannotBeBilledIsRefusedWithItsCause(t *testing.T) {
	for _, c := range [][3]string{
		{`"p"`, `{"charges":{"unit":"1"}}`, "tenants.t.contract.0.charges.0.code: give the code"},
		{`"p"`, `{"charges":{"code":"out","unit":"1"}}`, `plan "p" has no charge with the code "out"; the codes are OUT, T`},
		{`"p"`, `{"charges":{"code":"T","unit":"1"}}`, "has the volume model"},
		{`"p"`, `{"charges":{"code":"N","name":"New"}}`, "charges.0: the unit model takes unit"},
		{`"p"`, `{"charges":{"code":"N","name":"New","unit":"1","meter":"tokens"}}`, "charges.0.meter: no route of this charge"},
		{`"p"`, `{"discounts":{"percent":"101"}}`, "discounts.0.percent: 101 is out of range"},
		{`"p"`, `{"discounts":{"percent":"1","amount":"1"}}`, "exactly one of percent and amount"},
		{`"p"`, `{"discounts":[{"percent":"1"},{"percent":"1","from":"2027-01-01"}]}`, "discounts.1: this discount is listed twice"},
		{`"p"`, `{"discounts":{"percent":"1","codes":"X"}}`, `discounts.0.codes.0: no charge of the tenant's plan or contract has the code "X"`},
		{`"p"`, `{"commit":{"amount":"1","from":"2027-01-01"}}`, "commit.months: give the length"},
		{`"p"`, `{"commit":{"amount":"1.001","from":"2027-01-01","months":1}}`, "commit.amount: 1.001 has too many decimals"},
		{`"p"`, `[{"commit":{"amount":"1","from":"2027-01-31","months":1}},{"from":"2027-02-01","commit":{"amount":"1","from":"2027-02-01","months":1}}]`, "runs until 2027-02-28"},
		{`"p"`, `[{"base":"1"},{"base":"2"}]`, "contract.1.from: each contract after the first"},
		{`"free"`, `{"base":"1"}`, `plan "free" has no price`},
		{`[{"plan":"p"},{"plan":"eu","from":"2027-01-01"}]`, `{"base":"1"}`, "add a contract from 2027-01-01"},
		{`[{"plan":"free"},{"plan":"p","from":"2027-01-01"}]`, `{"from":"2027-01-01","charges":{"code":"T","model":"unit","unit":"1"}}`, ""},
	} {
		err := validate(t, contractPlans+`,"tenants":{"t":{"plan":`+c[0]+`,"contract":`+c[1]+`}}`)
		if (err == nil) != (c[2] == "") || err != nil && !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%s gives %v, want %s", c[1], err, c[2])
		}
	}
}

func TestAGatewayChargesTheContractOverThePlanAsThatChanges(t *testing.T) {
	var cfg Config
	if err := json.Unmarshal([]byte(`{`+contractPlans+`,"tenants":{"other":{"plan":"p"},"t":{"plan":"p","contract":{
		"charges":[{"code":"OUT","included":7},{"code":"B","name":"Bytes","meter":"bytes","unit":"1"}],
		"discounts":{"percent":"25","from":"2027-01-10","until":"2027-01-20"}}}}}`), &cfg); err != nil {
		t.Fatal(err)
	}
	s, err := Compile(1, &cfg)
	if err != nil {
		t.Fatal(err)
	}
	day := func(n int) time.Time { return time.Date(2027, 1, n, 0, 0, 0, 0, time.UTC) }
	want := func(s *Snapshot, tenant string, on int, ticks, free uint64) Standing {
		t.Helper()
		st := s.Standing(NamedPrincipal(tenant, "", ""), day(on).UnixMicro())
		if r := st.Tariff.Rates[0]; r.PerUnit.Whole != ticks || r.Free != free || st.Tariff.Balance == nil {
			t.Errorf("on day %d %s pays %s ticks after %d free units", on, tenant, r.PerUnit, r.Free)
		}
		return st
	}
	want(s, "other", 10, 2e8, 0)
	want(s, "t", 9, 2e8, 7)
	want(s, "t", 20, 2e8, 7)
	if st := want(s, "t", 10, 1.5e8, 7); !st.Holds(day(19).UnixMicro()) || st.Holds(day(20).UnixMicro()) {
		t.Error("the standing does not end with the discount")
	}
	if needs := s.ResponseNeeds(SeesNothing, day(1)); len(needs) != 1 || !strings.Contains(needs[0], `contract of tenant "t" charges for bytes`) {
		t.Errorf("a proxy is needed for %q", needs)
	}

	change := func(kind Kind, id, body string) (*Snapshot, error) {
		next, err := s.Apply(2, []Object{{Kind: kind, ID: id, Body: []byte(body)}})
		if err != nil {
			return nil, err
		}
		return next, next.CheckContractsSince(s, day(1))
	}
	plan := func(currency, code string) string {
		return `{"prepaid":true,"price":{"currency":"` + currency + `","charges":[{"name":"Out","code":"` + code + `","unit":"4"}]}}`
	}
	next, err := change(KindPlan, "p", plan("USD", "OUT"))
	if err != nil {
		t.Fatal(err)
	}
	want(next, "t", 10, 3e8, 7)
	want(s, "t", 10, 1.5e8, 7)
	for _, c := range []struct {
		kind           Kind
		id, body, want string
	}{
		{KindPlan, "p", plan("USD", "OUTPUT"), `tenants.t.contract.0.charges.0.code: plan "p" has no charge with the code "OUT"`},
		{KindPlan, "p", plan("JPY", "OUT"), "would read them as JPY"},
		{KindTenant, "t", `{"plan":"p","contract":{"from":"2027-06-01","base":"1"}}`, "keep today's contract"},
	} {
		if _, err := change(c.kind, c.id, c.body); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s gives %v, want %s", c.body, err, c.want)
		}
	}
}
