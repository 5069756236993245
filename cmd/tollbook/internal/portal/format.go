package portal

import (
	"cmp"
	"fmt"
	"html/template"
	"reflect"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/schemas"
)

// templateFuncs is the functions that templates use.
var templateFuncs = template.FuncMap{
	"n":     func(n reflect.Value) string { return human.Number(integer(n)) },
	"exact": func(n fmt.Stringer) string { return human.Grouped(n.String()) },
	"count": func(n reflect.Value, noun string) string { return human.Count(integer(n), noun) },
	"percent": func(part, whole reflect.Value) string {
		return percent(float64(integer(part)) / float64(max(integer(whole), 1)))
	},
	"size":     func(n reflect.Value) string { return humanize.Bytes(uint64(integer(n))) },
	"meter":    func(part, whole reflect.Value) meter { return meterOf(integer(part), integer(whole)) },
	"share":    percent,
	"money":    human.Money,
	"month":    month,
	"iso":      isoDate,
	"limit":    limitText,
	"scope":    scopeText,
	"why":      refusalReason,
	"past":     pastTense,
	"lasted":   lasted,
	"join":     strings.Join,
	"record":   func(r schemas.Record) *schemas.Record { return &r },
	"zero":     isZero,
	"negative": isNegative,
	"causes":   causesText,
	"sentence": sentence,
	"side":     diffSide,
	"price":    human.Price,
	"waited":   func(ms uint64) string { return lasted(1000 * ms) },
}

// integer lets a template pass any of Go's integers, or a pointer to one.
func integer(n reflect.Value) int64 {
	n = reflect.Indirect(n)
	if n.CanUint() {
		return int64(min(n.Uint(), 1<<63-1))
	}
	return n.Int()
}

// percent writes a share. It never rounds a small one to 0%, or a large one to 100%.
func percent(share float64) string {
	switch {
	case share > 0 && share < 0.001:
		return "under 0.1%"
	case share > 0.999 && share < 1:
		return "over 99.9%"
	}
	return strings.TrimSuffix(strconv.FormatFloat(100*share, 'f', 1, 64), ".0") + "%"
}

// sentence gives text a capital letter and a full stop.
func sentence(text string) string {
	first, size := utf8.DecodeRuneInString(text)
	if size == 0 {
		return ""
	}
	return string(unicode.ToUpper(first)) + strings.TrimSuffix(text[size:], ".") + "."
}

func lasted(us uint64) string {
	switch d := time.Duration(us) * time.Microsecond; {
	case d < time.Millisecond:
		return "under 1 ms"
	case d < time.Second:
		return fmt.Sprintf("%d ms", d.Milliseconds())
	default:
		return roundedDuration(d)
	}
}

func roundedDuration(d time.Duration) string {
	switch {
	case d < 100*time.Second:
		return fmt.Sprintf("%.0f s", max(d, 0).Seconds())
	case d < 100*time.Minute:
		return fmt.Sprintf("%.0f min", d.Minutes())
	case d < 48*time.Hour:
		return fmt.Sprintf("%.0f hours", d.Hours())
	}
	return fmt.Sprintf("%.0f days", d.Hours()/24)
}

func pastTense(verdict schemas.Verdict) string {
	return map[schemas.Verdict]string{schemas.Allow: "allowed", schemas.Deny: "denied", schemas.Shed: "shed"}[verdict]
}

// refusalReason gives a refusal's reason, to follow a colon.
func refusalReason(r books.Reason) string {
	switch {
	case r.Scope == schemas.ScopeOutage && r.Policy == rules.BalancePolicy:
		return "an outage on our side kept us from checking the prepaid balance, and nothing was taken from it"
	case r.Scope == schemas.ScopeTenant && r.Policy == rules.OwnCapPolicy:
		return "the monthly cap that the account set itself could not cover the most that a request may cost"
	case r.Policy == rules.FirstReportPolicy:
		return "the route had not yet reported how much a request uses, and until it has, an account's requests go one at a time"
	}
	switch r.Scope {
	case schemas.ScopeBalance:
		return "the prepaid balance could not cover the most that a request may cost"
	case schemas.ScopeOverload:
		switch r.Tier {
		case schemas.Paid:
			return "the service was overloaded, and shedding the free tier was not enough"
		case schemas.Enterprise:
			return "the service was overloaded, and shedding the other tiers was not enough"
		}
		return "the service was overloaded and the free tier went first"
	case schemas.ScopeOutage:
		return "an outage on our side kept us from checking the limit " + quoted(r.Policy) + ", and none of it was used"
	case schemas.ScopeAuth:
		switch r.Policy {
		case enforcer.PolicyInactiveTenant:
			return "the account had not started yet, or had ended"
		case enforcer.PolicySuspendedTenant:
			return "the account was suspended"
		case enforcer.PolicyExpiredKey:
			return "the key had expired"
		case enforcer.PolicyExpiredToken:
			return "the token had expired"
		case enforcer.PolicyIssuerUnavailable:
			return "an outage on our side kept us from checking the token"
		}
		return "the credential was missing or not valid"
	case schemas.ScopeConcurrency:
		return "the limit " + quoted(r.Policy) + " had as many requests in flight as it allows"
	case schemas.ScopeCredential:
		return "a credential had used up " + itsLimit(r)
	case schemas.ScopeApplication:
		return "an application had used up " + itsLimit(r)
	case schemas.ScopeTenant:
		return "the account had used up " + itsLimit(r)
	case schemas.ScopeRoute:
		return "the service's own limit " + quoted(r.Policy) + " had been reached"
	}
	return "a limit had been reached, and the record does not say which"
}

// quoted puts a name in quotes and in Unicode isolates, so that right-to-left text cannot reorder the sentence.
func quoted(name string) string { return "“\u2068" + name + "\u2069”" }

func itsLimit(r books.Reason) string {
	if r.Policy == "" || r.Policy == string(r.Scope) {
		return "its limit"
	}
	return "its limit " + quoted(r.Policy)
}

func limitText(l rules.Limit) string {
	what := cmp.Or(l.Meter, schemas.MeterUnits)
	if l.Rate+l.Ceiling == 1 && (what == schemas.MeterUnits || what == schemas.MeterRequests) {
		what = strings.TrimSuffix(what, "s")
	}
	switch {
	case l.Concurrency > 0:
		return human.Count(l.Concurrency, "request") + " at a time"
	case l.Spend != "":
		return fmt.Sprintf("Spend of %s each %s", human.Money(string(l.Spend)), l.Per)
	case l.Ceiling > 0:
		return fmt.Sprintf("%s %s each %s", human.Number(l.Ceiling), what, l.Per)
	}
	text := fmt.Sprintf("%s %s every %s", human.Number(l.Rate), what, l.Per)
	d, _ := l.Per.Duration()
	if unit := map[time.Duration]string{time.Second: "a second", time.Minute: "a minute", time.Hour: "an hour", 24 * time.Hour: "a day"}[d]; unit != "" {
		text = fmt.Sprintf("%s %s %s", human.Number(l.Rate), what, unit)
	}
	if l.Burst > 0 && l.Burst != l.Rate {
		text += ", in bursts of up to " + human.Number(l.Burst)
	}
	return text
}

func scopeText(s rules.RuleScope) (parts []string) {
	for _, field := range [][2]string{
		{"service", s.Service}, {"route", s.API}, {"plan", s.Plan}, {"tenant", s.Tenant}, {"application", s.Application}, {"credential", s.Credential},
	} {
		if field[1] == rules.Each {
			parts = append(parts, "each "+field[0])
		} else if field[1] != "" {
			parts = append(parts, field[0]+" "+field[1])
		}
	}
	if len(parts) == 0 {
		return []string{"all requests"}
	}
	return parts
}
