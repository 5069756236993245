package portal

// The page that edits, ends or calls off one of a tenant's contracts. contract_form.go has its fields.

import (
	"cmp"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

type contractData struct {
	*page
	contractForm
	// Terms is those of today or, for a contract that is still to come, of its first day.
	Terms api.Terms
	// Exists says that Stored is one of the tenant's contracts, and Planned that it is still to come.
	Exists, Planned bool
}

// readContract reads the contract that holds today or, if the address names a later date, the one from then.
func readContract(p *page) (d contractData, err error) {
	d.page = p
	if !p.Staff() {
		return d, pageError{http.StatusForbidden, "This needs a token with the role admin or finance."}
	} else if d.Terms, err = getTerms(p, civil.Date{}); err != nil {
		return d, err
	} else if len(d.Terms.Plans) == 0 {
		return d, pageError{http.StatusNotFound, "Only a tenant that the configuration lists can have a contract."}
	}
	if of := p.Param("of"); of != "" {
		i := slices.IndexFunc(d.Terms.Contracts, func(c price.Contract) bool { return c.From.String() == of })
		if i < 0 {
			return d, pageError{http.StatusNotFound, "The tenant has no contract from that date now."}
		}
		if from := d.Terms.Contracts[i].From; d.Terms.On.Before(from) {
			if d.Terms, err = getTerms(p, from); err != nil {
				return d, err
			}
			d.Planned = true
		}
	}
	if i := contractOn(d.Terms.Contracts, d.Terms.On); i >= 0 {
		d.Exists, d.Stored = true, d.Terms.Contracts[i]
		// A commitment outlasts the contract that made it, so the form has it until its term ends.
		for _, earlier := range slices.Backward(d.Terms.Contracts[:i]) {
			if c := earlier.Commit; d.Stored.Commit == nil && c != nil && d.Terms.On.Before(c.Until()) {
				d.Stored.Commit = c
			}
		}
	}
	d.List = *cmp.Or(d.Terms.ListPrice, &price.Price{})
	return d, nil
}

func contractPage(p *page) error {
	data, err := readContract(p)
	if err != nil {
		return err
	}
	return render(p, "contract", "Contract", data)
}

// Facts is what the page's forms were made from.
func (d contractData) Facts() facts {
	return append(facts{{"Plan", d.Terms.Plan}}, d.factsOf(&d.Stored)...)
}

func (d contractData) factsOf(c *price.Contract) (f facts) {
	currency := d.List.Currency
	for _, fee := range []fact{{"Base fee", string(c.Base)}, {"Minimum", string(c.Minimum)}} {
		if fee.Value != "" {
			f = append(f, fact{fee.Label, amountIn(fee.Value, currency)})
		}
	}
	for _, change := range c.Charges {
		listed := d.listed(change.Code)
		charge := change.Over(listed)
		text := billing.ChargeText(charge, currency)
		if listed.Name == "" {
			text += ", for " + cmp.Or(charge.Of, charge.Meter, "units") + " of " + cmp.Or(strings.Join(slices.Concat(charge.API, charge.Event), ", "), "every route")
		}
		f = append(f, fact{fmt.Sprintf("%s (%s)", charge.Name, change.Code), text})
	}
	for i, discount := range c.Discounts {
		text := billing.DiscountText(discount, currency)
		if discount.Name != "" {
			text = discount.Name + ", " + text
		}
		f = append(f, fact{fmt.Sprint("Discount ", i+1), text})
	}
	if c.Commit != nil {
		f = append(f, fact{"Commitment", fmt.Sprintf("%s over %s from %s", amountIn(c.Commit.Amount, currency), human.Count(c.Commit.Months, "month"), d.Date(c.Commit.From))})
	}
	return f
}

// changesTo says how each term of the stored contract becomes one of next.
func (d contractData) changesTo(next *price.Contract) (changes facts) {
	was, is := d.factsOf(&d.Stored), d.factsOf(next)
	for _, now := range is {
		if i := slices.IndexFunc(was, func(f fact) bool { return f.Label == now.Label }); i < 0 {
			now.Value += "\nNew"
		} else if was[i].Value != now.Value {
			now.Value += "\nWas " + was[i].Value
		}
		changes = append(changes, now)
	}
	for _, before := range was {
		if !slices.ContainsFunc(is, func(f fact) bool { return f.Label == before.Label }) {
			changes = append(changes, fact{before.Label, "Removed\nWas " + before.Value})
		}
	}
	return changes
}

// contractOfForm is [readContract] for a posted form. It also reads the date from which the change holds.
func contractOfForm(p *page) (d contractData, from civil.Date, err error) {
	if d, err = readContract(p); err == nil {
		err = p.unchanged(d.Facts())
	}
	if err == nil {
		from, err = p.dateField("from", d.Terms.On)
	}
	return d, from, err
}

func editContract(p *page) error {
	d, from, err := contractOfForm(p)
	if err != nil {
		return err
	}
	next, err := d.read(p.r.PostForm)
	if err != nil {
		return err
	} else if price.SameContract(&next, &d.Stored) && (!d.Exists || !from.Before(d.Stored.From) && !d.Planned) {
		return errSameTerms
	}
	next.From = from
	return d.store(&next, preview{Title: "Give " + p.tenantName() + " this contract from " + p.Date(from) + "?", Button: "Store the contract"})
}

func endContract(p *page) error {
	d, from, err := contractOfForm(p)
	switch {
	case err != nil:
		return err
	case !d.Exists:
		return errSameTerms
	case d.Planned:
		return d.store(nil, preview{Title: "Call off the contract from " + p.Date(d.Stored.From) + "?", Button: "Call it off", Danger: true})
	case from.Before(d.Stored.From):
		return badField("from", "The contract began on "+p.Date(d.Stored.From)+", so it cannot end before then.")
	}
	v := preview{Title: "Put " + p.tenantName() + " back on its plan's prices from " + p.Date(from) + "?", Button: "End the contract", Danger: true}
	if d.Stored.Commit != nil {
		v.Warnings = []string{"The commitment stands until its term ends. To cancel it, empty its fields in the contract's form."}
	}
	return d.store(&price.Contract{From: from, Commit: d.Stored.Commit}, v)
}

// store puts next, if any, among the tenant's contracts. The stored one stays only if it has begun, and next begins after it.
func (d contractData) store(next *price.Contract, v preview) error {
	contracts, at := slices.Clone(d.Terms.Contracts), contractOn(d.Terms.Contracts, d.Terms.On)
	replaces := d.Exists && (d.Planned || !d.Stored.From.Before(next.From))
	if replaces {
		contracts = slices.Delete(contracts, at, at+1)
	}
	if v.Facts = d.factsOf(&d.Stored); next != nil {
		before := contractOn(contracts, next.From)
		if before >= 0 && contracts[before].From == next.From || replaces && before+1 != at {
			return badField("from", "Another of the tenant's contracts begins on that day, or between it and this one. Choose another day.")
		}
		if v.Facts = d.changesTo(next); before+1 < len(contracts) {
			v.Facts = append(v.Facts, fact{"Replaced on", d.Date(contracts[before+1].From) + ", by the contract that is planned"})
		}
		if amendCommitment(contracts, d.Stored.Commit, next.Commit) {
			v.Warnings = append(v.Warnings, "The earlier commitment stands too, until its term ends.")
		}
		contracts = slices.Insert(contracts, before+1, *next)
	}
	change := func(edit api.TermsEdit) api.ContractChange {
		return api.ContractChange{Contracts: contracts, TermsEdit: edit}
	}
	return changeTerms(d.page, http.MethodPut, "contracts", change, d.Terms.Revision, func(*api.TermsReceipt) preview { return v })
}

// amendCommitment changes or cancels a commitment in each contract that has it, since any of them would keep it in force.
// One for a later term is a renewal instead. It reports whether the old one then stands.
func amendCommitment(contracts []price.Contract, was, is *price.Commitment) (stands bool) {
	for i := range contracts {
		if c := contracts[i].Commit; was == nil || c == nil || c.From != was.From {
			continue
		} else if is == nil || is.From.Before(was.Until()) {
			contracts[i].Commit = is
		} else {
			stands = true
		}
	}
	return stands
}
