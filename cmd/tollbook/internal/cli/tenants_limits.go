package cli

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// limitsView has a row for each count of each limit.
func limitsView(result api.TenantLimits) view {
	t := newTable("scope", "name", "limit", "application", "credential", "used", "remaining", "resets", "origin", "service", "api")
	var notes []string
	for _, l := range result.Limits {
		figure := func(n *schemas.Quantity) cell {
			switch {
			case n == nil:
				return cell{numeric: true}
			case l.IsMoney():
				return decimal(price.FormatExact(*n, result.Currency))
			}
			return number(n.Whole)
		}
		limit, scope := "the balance", l.Scope
		if l.Origin != rules.FromBalance {
			limit = limitText(l.Limit)
		}
		if zone, err := time.LoadLocation(result.Timezone); err == nil && (l.From.In(zone).Day() != 1 || l.Resets.In(zone).Day() != 1) && !l.Shared {
			limit = strings.Replace(limit, "a calendar month", "a billing period", 1)
		}
		if l.Shared {
			scope = "shared"
		}
		add := func(h api.Holder, used, remaining *schemas.Quantity) {
			t.add(text(scope), text(l.Name), text(limit), text(h.Application), text(h.Credential), figure(used), figure(remaining),
				timestamp(cmp.Or(l.Resets, h.Full)), text(l.Origin), text(cmp.Or(h.Service, l.Service)), text(cmp.Or(h.API, l.API)))
			if !h.Unrecorded.IsZero() {
				notes = append(notes, fmt.Sprintf("%s: used includes %s that gateways may have served whose records were lost, which is not billed",
					path.Join(l.Name, h.Application, h.Credential), h.Unrecorded))
			}
		}
		for _, h := range l.Holders {
			add(h, &h.Used, &h.Remaining)
		}
		if len(l.Holders) == 0 {
			add(api.Holder{Unrecorded: l.Unrecorded, Full: l.Full}, l.Used, l.Remaining)
		}
		if l.Exhausted && l.Remaining == nil && len(l.Holders) == 0 {
			notes = append(notes, l.Name+": nothing is left of it just now")
		}
	}
	if result.Source == api.FromRecords && len(result.Limits) > 0 {
		notes = append(notes, "no gateway is running, so these figures come from the records, which may have usage that no gateway counted")
	}
	if result.Partial {
		notes = append(notes, "the tenant has too many credentials or routes to list every count")
	}
	return view{rows: t, after: labelled("note", notes), text: func(p page) {
		p.line("Tenant %s is on plan %s (%s).", text(result.Tenant), text(result.Plan), result.Tier)
		if !result.Active {
			p.line("It is not served today.")
		} else if result.Suspended {
			p.line("It is suspended.")
		}
		if !result.Enforcing {
			p.line("Enforcement is off, so limits count and refuse nothing.")
		}
		if slices.ContainsFunc(result.Limits, func(l api.TenantLimit) bool { return l.IsMoney() }) {
			p.line("Spend is in %s.", result.Currency)
		}
		p.listing(t.only(slices.Concat(t.columns[:8], []string{"origin"}, t.filled("service", "api"))), "It has no limits.")
	}}
}
