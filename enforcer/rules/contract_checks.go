package rules

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const (
	maxContracts    = 100
	maxDiscounts    = 16 // in one contract
	maxCommitMonths = 120
)

// checkContracts checks what needs no plan.
func checkContracts(contracts []price.Contract, list place) {
	if len(contracts) > maxContracts {
		list.failf("%d contracts are too many; keep at most %d, and remove those of closed periods", len(contracts), maxContracts)
		return
	}
	for i := range contracts {
		c, p := &contracts[i], list.index(i)
		if i > 0 && !contracts[i-1].From.Before(c.From) {
			p.at("from").failf("each contract after the first needs a from date later than the one before")
		}
		for j, change := range c.Charges {
			if at := p.at("charges").index(j).at("code"); change.Code == "" {
				at.failf("give the code of the plan's charge that this changes, or a new code for a charge of its own")
			} else if slices.ContainsFunc(c.Charges[:j], func(other price.ChargeChange) bool { return other.Code == change.Code }) {
				at.failf("%.60q is listed twice; put its keys together", change.Code)
			}
		}
		checkDiscounts(c.Discounts, p.at("discounts"))
		if c.Commit != nil {
			checkCommitment(c.Commit, contracts[:i], p.at("commit"))
		}
	}
}

func checkDiscounts(discounts []price.Discount, list place) {
	if len(discounts) > maxDiscounts {
		list.failf("%d discounts are too many; a contract takes at most %d", len(discounts), maxDiscounts)
		return
	}
	for i, d := range discounts {
		p := list.index(i)
		if d.Name != "" {
			p.at("name").name(d.Name)
		}
		switch percent := d.Percent.Quantity(); {
		case (d.Percent == "") == (d.Amount == ""):
			p.failf(`a discount takes exactly one of percent and amount, such as percent: "10"`)
		case d.Amount != "":
			p.at("amount").money(d.Amount)
		case percent.IsZero() || percent.Compare(schemas.Whole(100)) > 0:
			p.at("percent").failf(`%s is out of range; use a percent above 0 and up to 100, such as "10"`, d.Percent)
		}
		for j, code := range d.Codes {
			p.at("codes").index(j).name(code)
		}
		if !d.Until.IsZero() && !d.From.Before(d.Until) {
			p.at("until").failf("until is the first day without the discount, so it must be after from")
		}
		if slices.ContainsFunc(discounts[:i], func(other price.Discount) bool {
			return d.Same(other) && (d.HoldsOn(other.From) || other.HoldsOn(d.From))
		}) {
			p.failf("this discount is listed twice for the same days; remove one, or give each its own name")
		}
	}
}

func checkCommitment(c *price.Commitment, earlier []price.Contract, p place) {
	switch {
	case c.Amount == "" || c.From.IsZero():
		p.failf(`a commitment takes amount, from and months, such as {amount: "12000.00", from: 2027-01-01, months: 12}`)
		return
	case c.Months < 1 || c.Months > maxCommitMonths:
		p.at("months").failf("give the length of the commitment, from 1 to %d months", maxCommitMonths)
		return
	}
	p.at("amount").money(c.Amount)
	for _, contract := range slices.Backward(earlier) {
		if before := contract.Commit; before != nil {
			if c.From != before.From && c.From.Before(before.Until()) {
				p.at("from").failf("the commitment before this one runs until %s; start this one then or later, or from %s to amend that one", before.Until(), before.From)
			}
			return
		}
	}
}

func (c *contract) place(root place, entry int) place {
	return root.at(pathOf(KindTenant, c.tenant)...).at("contract").index(entry)
}

// eachStage visits the stages in which the tenant is served under a contract, leaving out those that differ only in discounts.
func (c *contract) eachStage(visit func(s *stage, entry *price.Contract)) {
	var last stage
	for i := range c.stages {
		if s := &c.stages[i]; s.served && s.entry >= 0 && (s.entry != last.entry || s.plan != last.plan || s.listed != last.listed) {
			last = *s
			visit(s, &c.source.Contract[s.entry])
		}
	}
}

// priceName names the stage's price for a message.
func (s *stage) priceName() string {
	if s.listed != nil && len(s.plan.prices) > 1 {
		if s.listed.From.IsZero() {
			return fmt.Sprintf("the first price of plan %q", s.plan.Plan)
		}
		return fmt.Sprintf("the price of plan %q from %s", s.plan.Plan, s.listed.From)
	}
	return fmt.Sprintf("plan %q", s.plan.Plan)
}

// hasAmounts reports whether a contract means anything else in another currency.
func hasAmounts(c *price.Contract) bool {
	return c.Base != "" || c.Minimum != "" || c.Commit != nil ||
		slices.ContainsFunc(c.Discounts, func(d price.Discount) bool { return d.Amount != "" }) ||
		slices.ContainsFunc(c.Charges, func(ch price.ChargeChange) bool { return ch.Unit != "" || ch.Amount != "" || len(ch.Tiers) > 0 })
}

// checkFit holds each contract against every price that the tenant has while it is in force.
func (c *contract) checkFit(root place) {
	currencies, codes := map[int]string{}, map[int][]string{} // by entry
	c.eachStage(func(s *stage, entry *price.Contract) {
		p := c.place(root, s.entry)
		if len(s.plan.prices) == 0 && (hasAmounts(entry) || len(entry.Charges) > 0) {
			p.failf("plan %q has no price for this contract to change; give it one, such as price: {currency: USD}, or give the contract dates that leave that plan out", s.plan.Plan)
		}
		if s.listed == nil {
			return
		}
		currency := s.listed.Currency
		if currencies[s.entry] = cmp.Or(currencies[s.entry], currency); currencies[s.entry] != currency && hasAmounts(entry) {
			p.failf("this contract's amounts are in %s, and %s is in %s; add a contract from %s with amounts in that", currencies[s.entry], s.priceName(), currency, s.from)
		}
		for j := range entry.Charges {
			checkChange(&entry.Charges[j], s, p.at("charges").index(j))
		}
		for _, charge := range entry.Over(s.listed).Charges {
			codes[s.entry] = append(codes[s.entry], charge.Code)
		}
		if entry.Commit != nil {
			if _, err := price.Parse(string(entry.Commit.Amount), currency); err != nil {
				p.at("commit", "amount").failf("%v", err)
			}
		}
	})
	for i, entry := range c.source.Contract {
		if entry.Commit != nil {
			c.checkOneCurrency(entry.Commit, c.place(root, i).at("commit"))
		}
		for j, d := range entry.Discounts {
			for k, code := range d.Codes {
				if currencies[i] != "" && !slices.Contains(codes[i], code) {
					c.place(root, i).at("discounts").index(j).at("codes").index(k).failf("no charge of the tenant's plan or contract has the code %.60q; %s", code, listCodes(codes[i]))
				}
			}
		}
	}
}

// checkOneCurrency refuses a term in which the currency changes, since amounts in two do not add up.
func (c *contract) checkOneCurrency(term *price.Commitment, p place) {
	var currency string
	for i, s := range c.stages {
		over := i+1 < len(c.stages) && !term.From.Before(c.stages[i+1].from)
		if over || !s.served || s.listed == nil || !s.from.Before(term.Until()) {
			continue
		}
		if currency = cmp.Or(currency, s.listed.Currency); currency != s.listed.Currency {
			p.failf("the tenant's price changes from %s to %s on %s, within this commitment; end it before then", currency, s.listed.Currency, s.from)
			return
		}
	}
}

func listCodes(codes []string) string {
	codes = slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(codes))), func(code string) bool { return code == "" })
	if len(codes) == 0 {
		return "none has a code, so give the plan's charge one"
	}
	return fmt.Sprintf("the codes are %.200s", strings.Join(codes, ", "))
}

// checkChange checks the charge that a change makes of a stage's price.
func checkChange(change *price.ChargeChange, s *stage, p place) {
	i := slices.IndexFunc(s.listed.Charges, change.IsFor)
	var listed price.Charge
	if i >= 0 {
		listed = s.listed.Charges[i]
	}
	switch merged := change.Over(listed); {
	case i < 0 && change.Name == "":
		var codes []string
		for _, charge := range s.listed.Charges {
			codes = append(codes, charge.Code)
		}
		p.at("code").failf("%s has no charge with the code %.60q; %s. To add a charge, give it a name and a price. To leave that price out, give the contract a from date", s.priceName(), change.Code, listCodes(codes))
	case i >= 0 && slices.ContainsFunc(s.listed.Charges[i+1:], change.IsFor):
		p.at("code").failf("%s has several charges with the code %.60q; give each its own", s.priceName(), change.Code)
	case i >= 0 && change.Model == "" && !merged.FitsModel():
		p.failf("charge %.60q of %s has the %s model, which does not take these keys; to change the model, name it, such as model: unit", change.Code, s.priceName(), cmp.Or(listed.Model, price.ModelUnit))
	default:
		checkCharge(&merged, p)
	}
}

// CheckContractsSince returns the [Problems] that a change from an earlier snapshot gives contracts, or nil.
// They are those that the configuration alone does not show, or that a stored contract may have come to have.
func (s *Snapshot) CheckContractsSince(earlier *Snapshot, now time.Time) error {
	var problems Problems
	s.checkContractsSince(place{problems: &problems}, earlier, now)
	return problems.orNil()
}

func (s *Snapshot) checkContractsSince(root place, earlier *Snapshot, now time.Time) {
	var changed []*contract
	for c := range s.contracts.values() {
		if c != earlier.contracts.get(idOf(c.tenant)) || s.settings != earlier.settings {
			changed = append(changed, c)
		}
	}
	slices.SortFunc(changed, byTenantName)
	for _, c := range changed {
		was := earlier.contracts.get(idOf(c.tenant))
		s.checkContractReach(root, c, was, earlier)
		if was == nil {
			continue
		}
		before, after := was.at(now.UnixMicro()), c.at(now.UnixMicro())
		if before.entry < 0 || before.listed == nil || after.listed == nil {
			continue
		}
		entry := &was.source.Contract[before.entry]
		switch st := s.Standing(NamedPrincipal(c.tenant, "", ""), now.UnixMicro()); {
		case after.entry >= 0 && before.listed.Currency != after.listed.Currency && hasAmounts(entry) && price.SameContract(entry, &c.source.Contract[after.entry]):
			c.place(root, after.entry).failf("this contract's amounts are in %s, and the change would read them as %s; change or remove the contract with it", before.listed.Currency, after.listed.Currency)
		case after.entry < 0 && before.tariff != nil && !price.SameContract(entry, &c.source.Contract[0]) &&
			(st.Tariff.Balance != nil || slices.ContainsFunc(st.Quotas(), func(q *Quota) bool { return q.Counts == Money })):
			// The books would go on with the contract that is replaced, and gateways would not know of it.
			c.place(root, 0).at("from").failf("a balance or a spend limit needs the tenant's prices until %s too; keep today's contract as the first in the list", c.source.Contract[0].From)
		}
	}
}

// checkContractReach keeps out a charge that could never bill. One that was stored before may go on naming a route that has since gone.
func (s *Snapshot) checkContractReach(root place, c, was *contract, earlier *Snapshot) {
	c.eachStage(func(st *stage, entry *price.Contract) {
		p := c.place(root, st.entry)
		if st.tariff == nil {
			return
		}
		if st.tariff.Balance != nil && c != was {
			s.checkPrepaid(p, st.tariff)
		}
		for j, change := range entry.Charges {
			charge := st.tariff.Rates[slices.IndexFunc(st.tariff.Rates, func(r price.Rate) bool { return change.IsFor(*r.Charge) })].Charge
			var before Problems
			if was.changes(change) {
				s.checkChargeReach(place{problems: &before}, charge, earlier.settings.Events)
			}
			if len(before) == 0 {
				s.checkChargeReach(p.at("charges").index(j), charge, s.settings.Events)
			}
		}
	})
}
