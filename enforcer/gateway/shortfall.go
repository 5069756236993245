package gateway

// This file words a refusal by a limit that could not reserve what the request may use.

import (
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// shortfall is the part of a problem that says by how much. Its amounts are exact decimals, of a currency or of a meter.
type shortfall struct {
	Needed    string `json:"needed,omitempty"`
	Remaining string `json:"remaining,omitempty"`
	Currency  string `json:"currency,omitempty"`
	Meter     string `json:"meter,omitempty"`
}

// explainShortfall completes the problem of a request that l refused.
func (p *problem) explainShortfall(d *enforcer.Decision, l *enforcer.LimitState) {
	verb, unit, amount := "use", l.Meter, func(n uint64) string { return strconv.FormatUint(n, 10) }
	if l.Counts == rules.Money {
		verb, unit, amount = "cost", l.Currency, func(ticks uint64) string { return price.FormatExact(price.OfTicks(ticks), l.Currency) }
		p.Currency = l.Currency
	} else {
		p.Meter = l.Meter
	}
	p.Needed, p.Remaining = amount(l.Needed), amount(l.Remaining)
	need := fmt.Sprintf("This request may %s up to %s %s", verb, p.Needed, unit)
	left := fmt.Sprintf("has %s %s left, apart from what requests in flight have reserved.", p.Remaining, unit)
	retry := fmt.Sprintf("Retry in %d s.", roundUp(d.RetryAfter, time.Second))

	switch {
	case d.Scope == schemas.ScopeBalance:
		p.Type, p.Title, p.Status, p.RetryAfterMS = "about:blank", http.StatusText(http.StatusPaymentRequired), http.StatusPaymentRequired, 0
		p.Detail = fmt.Sprintf("%s, and the prepaid balance %s Top it up.", need, left)
	case d.Oversize:
		p.RetryAfterMS = 0
		p.Detail = fmt.Sprintf("%s, more than the %s limit '%s' ever holds, so waiting will not help. It has %s %s left.", need, d.Scope, d.Policy, p.Remaining, unit)
	case l.Estimated:
		p.Detail = fmt.Sprintf("%s, and what is left of the %s limit '%s' cannot be confirmed just now. %s", need, d.Scope, d.Policy, retry)
	default:
		p.Detail = fmt.Sprintf("%s, and the %s limit '%s' %s %s", need, d.Scope, d.Policy, left, retry)
	}
	if d.Endpoint().Usage != "" && l.Meter != schemas.MeterBytes && (l.Remaining > 0 || d.Oversize) {
		p.Detail += " A request needs less if it names a lower maximum of output tokens, and has only text of its own as input."
	}
}
