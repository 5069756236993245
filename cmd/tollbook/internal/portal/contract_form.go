package portal

// The fields of a contract. Reading them changes a copy of the stored contract, so a term that has no field stays as it is.

import (
	"cmp"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

// contractForm is a contract, and the plan's price that it changes.
type contractForm struct {
	Stored price.Contract
	List   price.Price
}

// input is one field. Hint is what holds if it is left empty.
type input struct{ Name, Label, Value, Hint string }

// chargeRow is the fields of one charge.
type chargeRow struct {
	Name, Code, ListPrice string
	Inputs                []input
	// Remove names the box that drops a charge which only the contract has.
	Remove string
}

func (f contractForm) listed(code string) price.Charge {
	if i := slices.IndexFunc(f.List.Charges, func(c price.Charge) bool { return c.Code == code }); i >= 0 {
		return f.List.Charges[i]
	}
	return price.Charge{}
}

// changes has the contract's own changes, and then an empty one for each other code of the plan.
func (f contractForm) changes() []price.ChargeChange {
	changes := slices.Clone(f.Stored.Charges)
	for _, c := range f.List.Charges {
		if c.Code != "" && !slices.ContainsFunc(changes, func(ch price.ChargeChange) bool { return ch.IsFor(c) }) {
			changes = append(changes, price.ChargeChange{Code: c.Code})
		}
	}
	return changes
}

func chargeField(key, code string) string { return key + "_of_" + url.QueryEscape(code) }

// Charges lists the charges that a contract can change.
func (f contractForm) Charges() (rows []chargeRow) {
	for _, change := range f.changes() {
		listed := f.listed(change.Code)
		merged := change.Over(listed)
		row := chargeRow{Name: merged.Name, Code: change.Code}
		if listed.Name != "" {
			row.ListPrice = billing.ChargeText(listed, f.List.Currency)
		} else {
			row.Remove = chargeField("drop", change.Code)
		}
		add := func(key, label string, value, hint price.Decimal) {
			row.Inputs = append(row.Inputs, input{chargeField(key, change.Code), label, string(value), string(hint)})
		}
		for i, tier := range merged.Tiers {
			own, fallback, label := price.TierTerms{}, listedTier(listed, merged.Tiers, i), "above that"
			if len(change.Tiers) > 0 {
				own = tier
			}
			if tier.UpTo > 0 {
				label = "up to " + human.Number(tier.UpTo)
			}
			if add(fmt.Sprint("unit", i), "Each, "+label, own.Unit, fallback.Unit); tier.Flat != "" {
				add(fmt.Sprint("flat", i), "Fee, "+label, own.Flat, fallback.Flat)
			}
		}
		if merged.Model == price.ModelPackage {
			add("amount", "For each "+human.Number(merged.Size), change.Amount, listed.Amount)
		} else if len(merged.Tiers) == 0 {
			add("unit", "Each", change.Unit, listed.Unit)
		}
		included := input{chargeField("included", change.Code), "Included", "", human.Number(listed.Included)}
		if change.Included != nil {
			included.Value = human.Number(*change.Included)
		}
		row.Inputs = append(row.Inputs, included)
		rows = append(rows, row)
	}
	return rows
}

// listedTier returns the plan's tier in place of one of these, if the plan's have the same bounds.
func listedTier(listed price.Charge, tiers []price.TierTerms, i int) price.TierTerms {
	if slices.EqualFunc(listed.Tiers, tiers, func(a, b price.TierTerms) bool { return a.UpTo == b.UpTo }) {
		return listed.Tiers[i]
	}
	return price.TierTerms{UpTo: tiers[i].UpTo}
}

// Uncoded names the plan's charges that a contract cannot change.
func (f contractForm) Uncoded() (names []string) {
	for _, c := range f.List.Charges {
		if c.Code == "" {
			names = append(names, c.Name)
		}
	}
	return names
}

// discountRow is a stored discount, or the empty row for a new one. Key ends the names of its fields.
type discountRow struct {
	price.Discount
	Key string
	New bool
}

func (f contractForm) Discounts() (rows []discountRow) {
	for i, d := range f.Stored.Discounts {
		rows = append(rows, discountRow{d, fmt.Sprint("_of_discount_", i+1), false})
	}
	return append(rows, discountRow{Key: "_of_new_discount", New: true})
}

// CodesText is the value of the field for the discount's codes.
func (r discountRow) CodesText() string { return strings.Join(r.Codes, ", ") }

// fieldReader reads a form's fields into their places, and keeps the first refusal. A field that was not sent changes nothing.
type fieldReader struct {
	values   url.Values
	currency string
	err      error
}

// readField sets a value from a field, or to its zero if the field is empty.
func readField[T any](r *fieldReader, name string, into *T, parse func(string) (T, error)) {
	var value T
	var err error
	if text := strings.TrimSpace(r.values.Get(name)); text != "" {
		value, err = parse(text)
	}
	if err != nil {
		r.refuse(name, err.Error())
	} else if r.values.Has(name) {
		*into = value
	}
}

func (r *fieldReader) refuse(name, why string) { r.err = cmp.Or(r.err, badField(name, why)) }

func (r *fieldReader) amount(name string, into *price.Decimal) {
	readField(r, name, into, func(text string) (price.Decimal, error) { return billing.ReadAmount(text, r.currency) })
}

func (r *fieldReader) date(name string, into *civil.Date) {
	readField(r, name, into, func(text string) (date civil.Date, err error) {
		err = date.UnmarshalText([]byte(text))
		return date, err
	})
}

func (r *fieldReader) count(name string, into **int64) {
	readField(r, name, into, func(text string) (*int64, error) {
		n, err := readCount(text)
		return &n, err
	})
}

func readCount(text string) (int64, error) {
	digits, _ := billing.ReadAmount(text, "") // empty if it fails
	n, err := strconv.ParseInt(string(digits), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("%.40q is not a whole number, such as 1,000", text)
	}
	return n, nil
}

// read returns the stored contract with what was typed.
func (f contractForm) read(values url.Values) (price.Contract, error) {
	r, c := &fieldReader{values: values, currency: f.List.Currency}, f.Stored
	r.amount("base", &c.Base)
	r.amount("minimum", &c.Minimum)
	c.Charges, c.Discounts = nil, nil
	for _, change := range f.changes() {
		if values.Has(chargeField("drop", change.Code)) {
			continue
		}
		if r.charge(&change, f.listed(change.Code)); !reflect.DeepEqual(change, price.ChargeChange{Code: change.Code}) {
			c.Charges = append(c.Charges, change)
		}
	}
	if added := r.newCharge(f.changes()); added != nil {
		c.Charges = append(c.Charges, *added)
	}
	for _, row := range f.Discounts() {
		if values.Has("remove" + row.Key) {
			continue
		}
		if r.discount(&row); row.Percent != "" || row.Amount != "" {
			c.Discounts = append(c.Discounts, row.Discount)
		}
	}
	c.Commit = r.commitment(*cmp.Or(c.Commit, &price.Commitment{}))
	return c, r.err
}

func (r *fieldReader) charge(change *price.ChargeChange, listed price.Charge) {
	name := func(key string) string { return chargeField(key, change.Code) }
	r.amount(name("unit"), &change.Unit)
	r.amount(name("amount"), &change.Amount)
	r.count(name("included"), &change.Included)
	// A contract replaces all of a charge's tiers or none, so those that were left empty are copied from the plan.
	tiers := slices.Clone(change.Over(listed).Tiers)
	for i := range tiers {
		tier, fallback := &tiers[i], listedTier(listed, tiers, i)
		unit, flat := name(fmt.Sprint("unit", i)), name(fmt.Sprint("flat", i))
		was := *tier
		r.amount(unit, &tier.Unit)
		r.amount(flat, &tier.Flat)
		if was.Unit != "" {
			if tier.Unit = cmp.Or(tier.Unit, fallback.Unit); tier.Unit == "" {
				r.refuse(unit, "The plan has no such tier, so give it a price. 0 makes it free.")
			}
		}
		if was.Flat != "" {
			tier.Flat = cmp.Or(tier.Flat, fallback.Flat)
		}
	}
	if slices.Equal(tiers, listed.Tiers) && !slices.Equal(tiers, change.Tiers) {
		change.Tiers = nil
	} else if len(tiers) > 0 {
		change.Tiers = tiers
	}
}

// newCharge reads a charge with a price for each unit, or returns nil if its fields are empty.
func (r *fieldReader) newCharge(existing []price.ChargeChange) *price.ChargeChange {
	text := func(key string) string { return strings.TrimSpace(r.values.Get("new_charge_" + key)) }
	c := price.ChargeChange{Code: text("code"), Name: text("name"), Meter: text("meter")}
	if route := text("route"); route != "" {
		c.API = []string{route}
	}
	if event := text("event"); event != "" {
		c.Event = []string{event}
	}
	r.amount("new_charge_price", &c.Unit)
	r.count("new_charge_included", &c.Included)
	switch {
	case reflect.DeepEqual(c, price.ChargeChange{}):
		return nil
	case c.Name == "":
		r.refuse("new_charge_name", "Give the new charge a name, or empty its other fields too.")
	case c.Code == "":
		r.refuse("new_charge_code", "Give the new charge a code.")
	case slices.ContainsFunc(existing, func(other price.ChargeChange) bool { return other.Code == c.Code }):
		r.refuse("new_charge_code", "Another charge has this code. Change that one above, or choose another code.")
	case c.Unit == "":
		r.refuse("new_charge_price", "Give the new charge a price.")
	}
	return &c
}

func (r *fieldReader) discount(row *discountRow) {
	readField(r, "name"+row.Key, &row.Name, func(text string) (string, error) { return text, nil })
	readField(r, "percent"+row.Key, &row.Percent, func(text string) (price.Decimal, error) { return billing.ReadAmount(strings.TrimSuffix(text, "%"), "") })
	r.amount("amount"+row.Key, &row.Amount)
	r.date("from"+row.Key, &row.From)
	r.date("until"+row.Key, &row.Until)
	if typed := r.values.Get("codes" + row.Key); r.values.Has("codes"+row.Key) && typed != row.CodesText() { // a stored code may hold a comma
		row.Codes = nil
		for code := range strings.SplitSeq(typed, ",") {
			if code = strings.TrimSpace(code); code != "" {
				row.Codes = append(row.Codes, code)
			}
		}
	}
	unused := row.New && reflect.DeepEqual(row.Discount, price.Discount{})
	if !unused && (row.Percent == "") == (row.Amount == "") {
		r.refuse("percent"+row.Key, "Give a discount either a percent or an amount.")
	}
}

func (r *fieldReader) commitment(c price.Commitment) *price.Commitment {
	r.amount("commitment", &c.Amount)
	r.date("commitment_from", &c.From)
	readField(r, "commitment_months", &c.Months, readCount)
	switch {
	case c == price.Commitment{}:
		return nil
	case c.Amount == "":
		r.refuse("commitment", "Give the commitment an amount, or empty its other fields too.")
	case c.From.IsZero():
		r.refuse("commitment_from", "Give the commitment its first day.")
	case c.Months == 0:
		r.refuse("commitment_months", "Give the commitment its number of months.")
	}
	return &c
}
