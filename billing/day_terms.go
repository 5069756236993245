package billing

import (
	"cmp"
	"context"
	"strings"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/price"
)

// DayTerms is what a tenant pays on one day.
type DayTerms struct {
	Plan      string           `json:"plan"`
	ListPrice *price.Price     `json:"list_price,omitempty" doc:"The plan's own price."`
	Price     *price.Price     `json:"price,omitempty" doc:"With the contract's base, minimum and charges. Absent if the day is not charged."`
	Discounts []price.Discount `json:"discounts,omitempty"`
}

// TermsOn returns the terms that a close would now give a tenant's day.
func (l *Ledger) TermsOn(ctx context.Context, tenant string, date civil.Date) (t DayTerms, err error) {
	month, err := ParsePeriod(date.String()[:len(periodLayout)])
	if err != nil {
		return t, err
	}
	config, err := l.ownConfig(ctx)
	if err != nil {
		return t, err
	}
	days, err := config.calendar(month, tenant)
	if err != nil {
		return t, err
	}
	day := date.Day - 1
	part := config.termsOn(tenant, days, day)
	t = DayTerms{Plan: part.Plan, Price: part.Price, Discounts: part.Discounts}
	if listed := config.tenants[tenant].latest(); listed != nil && t.Plan == "" { // it has not started, or has ended
		t.Plan = listed.PlanOn(date)
	}
	if versions := config.plans[t.Plan]; versions.latest() != nil {
		t.ListPrice = priceList.on(versions, days, day)
	}
	return t, nil
}

// PriceItem is a fee, a charge or a discount, in words.
type PriceItem struct {
	Name, Price string
	// ListPrice is empty unless a contract changes the plan's.
	ListPrice string
}

// Items lists the day's fees, charges and discounts.
func (t DayTerms) Items() (items []PriceItem) {
	if t.Price == nil {
		return nil
	}
	list, currency := cmp.Or(t.ListPrice, t.Price), t.Price.Currency
	add := func(name, own, listed string) {
		if own == listed {
			listed = ""
		} else if listed == "" {
			listed = "none"
		}
		if own != "" {
			items = append(items, PriceItem{name, own, listed})
		}
	}
	add("Base fee", periodicText(t.Price.Base, currency), periodicText(list.Base, currency))
	add("Minimum", periodicText(t.Price.Minimum, currency), periodicText(list.Minimum, currency))
	for i, c := range t.Price.Charges {
		var listed string
		if i < len(list.Charges) { // a contract's own charges come last
			listed = ChargeText(list.Charges[i], currency)
		}
		add(c.Name, ChargeText(c, currency), listed)
	}
	for _, d := range t.Discounts {
		items = append(items, PriceItem{Name: cmp.Or(d.Name, "Discount"), Price: DiscountText(d, currency)})
	}
	return items
}

func amountText(amount price.Decimal, currency string) string {
	return human.Price(string(cmp.Or(amount, "0")), currency) + " " + currency
}

func periodicText(amount price.Decimal, currency string) string {
	if amount == "" {
		return ""
	}
	return amountText(amount, currency) + " a period"
}

// ChargeText says what a charge costs.
func ChargeText(c price.Charge, currency string) string {
	var steps []string
	for i, tier := range c.Tiers {
		step := amountText(tier.Unit, currency) + " each"
		if tier.Flat != "" {
			step += " and a fee of " + amountText(tier.Flat, currency)
		}
		if tier.UpTo > 0 {
			step += " up to " + human.Number(tier.UpTo)
		} else if i > 0 {
			step += " above that"
		}
		steps = append(steps, step)
	}
	text := strings.Join(steps, ", ")
	switch c.Model {
	case price.ModelGraduated:
	case price.ModelVolume:
		text = "by total volume, " + text
	case price.ModelPackage:
		text = amountText(c.Amount, currency) + " for each " + human.Number(c.Size)
	default:
		text = amountText(c.Unit, currency) + " each"
	}
	if c.Included > 0 {
		text += ", with " + human.Number(c.Included) + " included"
	}
	return text
}

// DiscountText says what a discount takes off, and when.
func DiscountText(d price.Discount, currency string) string {
	text := cmp.Or(periodicText(d.Amount, currency), string(d.Percent)+"%") + " off"
	if len(d.Codes) > 0 {
		text += " " + strings.Join(d.Codes, ", ")
	}
	if !d.From.IsZero() {
		text += ", from " + d.From.String()
	}
	if !d.Until.IsZero() {
		text += ", through " + d.Until.Plus(-1).String()
	}
	return text
}
