package billing

import (
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
)

var contractList = datedList[rules.Tenant, price.Contract]{
	of:   func(t *rules.Tenant) []price.Contract { return t.Contract },
	from: func(c *price.Contract) civil.Date { return c.From },
	same: price.SameContract,
}

// hasContract reports whether any version of a tenant has a contract.
func hasContract(t timeline[rules.Tenant]) bool {
	return slices.ContainsFunc(t, func(v version[rules.Tenant]) bool { return v.value != nil && len(v.value.Contract) > 0 })
}

// withContract returns a day's terms with the contract that the tenant had on that day.
func (p Part) withContract(t timeline[rules.Tenant], c *calendar, day int) Part {
	if p.Price == nil || !hasContract(t) {
		return p
	}
	today := c.dates[day]
	then, latest := contractList.on(t, c, day), t.latest().ContractOn(today)
	p.Price, p.Discounts = then.Over(p.Price), then.DiscountsOn(today)
	if latest == nil || latest == then {
		return p
	}
	// The latest contract has no date, so it does not reach back to this day. The dates of its discounts do.
	dated := slices.DeleteFunc(latest.DiscountsOn(today), func(d price.Discount) bool { return d.From.IsZero() })
	p.Discounts = append(slices.DeleteFunc(p.Discounts, func(old price.Discount) bool {
		replaced := slices.ContainsFunc(dated, func(d price.Discount) bool { return d.Name == old.Name })
		moved := slices.ContainsFunc(latest.Discounts, old.Same) && !slices.ContainsFunc(latest.DiscountsOn(today), old.Same)
		return replaced || moved
	}), dated...)
	return p
}

// sameTerms reports whether two parts differ at most in their days.
func (p *Part) sameTerms(other *Part) bool {
	return p.Plan == other.Plan && p.IfSeen == other.IfSeen && p.Prepaid == other.Prepaid && samePrice(p.Price, other.Price) &&
		slices.EqualFunc(p.Discounts, other.Discounts, func(a, b price.Discount) bool { return a.Same(b) })
}

// Working says how a discount or a true-up came to its amount. It is empty for other lines.
func (l Line) Working() string {
	switch {
	case l.Discount != nil:
		return l.Discount.String()
	case l.Commitment != nil:
		return l.Commitment.working()
	}
	return ""
}
