package export

import (
	"cmp"
	"io"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// charge is a row of FOCUS 1.2. The specification has unit price times quantity
// equal the list cost, so a line of several prices becomes a row for each.
type charge struct {
	entry
	seller                     rules.Party
	issuer, description        string
	category, class, frequency string
	billed, list               string
	// These are null for corrections, credits, discounts and true-ups.
	quantity, unit, unitPrice, sku, skuPrice, skuMeter, pricingCategory string
	// These are null for all but usage.
	consumed, consumedUnit string
}

func (e entry) charges(seller rules.Party) ([]charge, error) {
	issuer := cmp.Or(seller.Name, "tollbook") // FOCUS allows no null here
	c := charge{entry: e, seller: seller, issuer: issuer, description: e.Name, billed: e.Amount, list: e.Amount}
	switch e.Kind {
	case void:
		c.category, c.class, c.frequency = "Adjustment", "Correction", "One-Time"
		return []charge{c}, nil
	case credit:
		c.category, c.class, c.frequency = "Credit", "Correction", "One-Time"
		return []charge{c}, nil
	case price.Discounted:
		c.category, c.frequency = "Credit", "Recurring"
		return []charge{c}, nil
	case price.Commit:
		c.category, c.frequency = "Adjustment", "One-Time"
		return []charge{c}, nil
	case price.Prepaid:
		if c.category, c.frequency = "Credit", "One-Time"; e.Corrects != "" {
			c.class = "Correction"
		}
		return []charge{c}, nil
	case price.Correction:
		return c.corrections(), nil
	}
	c.category, c.frequency, c.pricingCategory = "Purchase", "Recurring", "Standard"
	if e.Kind != price.Usage {
		c.quantity, c.unit, c.sku, c.skuMeter = "1", "Units", string(e.Kind), "Fee"
		return []charge{c.at(e.UnitPrice)}, nil
	}
	c.sku, c.skuMeter = cmp.Or(e.Code, e.Name), e.Meter
	portions, err := portionsOf(e.Line.Line, e.Currency)
	charges := make([]charge, len(portions))
	for i, p := range portions {
		charges[i] = c.forPortion(p)
	}
	return charges, err
}

// corrections has a row for each line of the earlier period that changed.
func (c charge) corrections() (charges []charge) {
	for _, change := range c.Changes {
		row := c
		row.ID, row.From, row.To, row.description = change.ID, change.From, change.To, c.Name+": "+change.Name
		row.category, row.class, row.frequency = "Purchase", "Correction", "Recurring"
		row.billed = price.Format(change.AmountMinor-change.WasAmountMinor, c.Currency)
		row.list = row.billed
		switch change.Kind {
		case price.Usage:
			row.category, row.frequency = "Usage", "Usage-Based"
			row.consumed, row.consumedUnit = change.Added(), unitOf(change.Meter)
		case price.Discounted:
			row.category = "Credit"
		}
		charges = append(charges, row)
	}
	return charges
}

func (c charge) forPortion(p portion) charge {
	c.billed, c.list, c.quantity, c.unit = price.Format(p.billedMinor, c.Currency), p.cost, p.quantity.String(), "Units"
	if p.label != "" {
		c.description += ": " + p.label
	}
	if !p.flat {
		c.category, c.frequency = "Usage", "Usage-Based"
		c.consumed, c.consumedUnit, c.unit = p.consumed.String(), unitOf(c.Meter), unitOf(c.Meter)
	}
	if p.size > 0 {
		c.unit = strconv.FormatUint(p.size, 10) + " " + c.unit
	}
	return c.at(p.unitPrice)
}

// at names the price by what it is, so that its id is the same for every tenant and in every month.
func (c charge) at(unitPrice string) charge {
	c.unitPrice, c.skuPrice = unitPrice, c.sku+" at "+unitPrice+" "+c.Currency+"/"+c.unit
	return c
}

// unitOf writes a meter in FOCUS's unit format: output_tokens is Output Tokens.
func unitOf(meter string) string {
	if meter == schemas.MeterBytes {
		return "B"
	}
	words := strings.FieldsFunc(meter, func(r rune) bool { return r == '_' || r == '-' || r == ' ' })
	for i, word := range words {
		letters := []rune(word)
		words[i] = strings.ToUpper(string(letters[0])) + string(letters[1:])
	}
	return cmp.Or(strings.Join(words, " "), "Units")
}

// decimal writes 5 as 5.0, or a reader that infers types would take the column for integers.
func decimal(name string, value func(charge) string) column[charge] {
	return figure(name, func(c charge) string {
		number := value(c)
		if number != "" && !strings.Contains(number, ".") {
			number += ".0"
		}
		return number
	})
}

func always(value string) func(charge) string { return func(charge) string { return value } }

var focusColumns = []column[charge]{
	decimal("BilledCost", func(c charge) string { return c.billed }),
	text("BillingAccountId", func(c charge) string { return c.of.Tenant }),
	text("BillingAccountName", func(c charge) string { return c.of.BuyerName() }),
	text("BillingCurrency", func(c charge) string { return c.Currency }),
	text("BillingPeriodEnd", func(c charge) string { return stamp(c.of.To) }),
	text("BillingPeriodStart", func(c charge) string { return stamp(c.of.From) }),
	text("ChargeCategory", func(c charge) string { return c.category }),
	text("ChargeClass", func(c charge) string { return c.class }),
	text("ChargeDescription", func(c charge) string { return c.description }),
	text("ChargeFrequency", func(c charge) string { return c.frequency }),
	text("ChargePeriodEnd", func(c charge) string { return stamp(c.To) }),
	text("ChargePeriodStart", func(c charge) string { return stamp(c.From) }),
	text("CommitmentDiscountStatus", always("")), // the rules for ConsumedQuantity read it
	decimal("ConsumedQuantity", func(c charge) string { return c.consumed }),
	text("ConsumedUnit", func(c charge) string { return c.consumedUnit }),
	decimal("ContractedCost", func(c charge) string { return c.list }),
	decimal("ContractedUnitPrice", func(c charge) string { return c.unitPrice }),
	decimal("EffectiveCost", func(c charge) string { return c.billed }),
	text("InvoiceId", func(c charge) string { return c.number }),
	text("InvoiceIssuerName", func(c charge) string { return c.issuer }),
	decimal("ListCost", func(c charge) string { return c.list }),
	decimal("ListUnitPrice", func(c charge) string { return c.unitPrice }),
	text("PricingCategory", func(c charge) string { return c.pricingCategory }),
	text("PricingCurrency", func(c charge) string { return c.Currency }),
	decimal("PricingCurrencyContractedUnitPrice", func(c charge) string { return c.unitPrice }),
	decimal("PricingCurrencyEffectiveCost", func(c charge) string { return c.billed }),
	decimal("PricingCurrencyListUnitPrice", func(c charge) string { return c.unitPrice }),
	decimal("PricingQuantity", func(c charge) string { return c.quantity }),
	text("PricingUnit", func(c charge) string { return c.unit }),
	text("ProviderName", func(c charge) string { return c.issuer }),
	text("PublisherName", func(c charge) string { return c.issuer }),
	text("ServiceCategory", always("Other")),
	text("ServiceName", always("API")),
	text("ServiceSubcategory", always("Other (Other)")),
	text("SkuId", func(c charge) string { return c.sku }),
	text("SkuMeter", func(c charge) string { return c.skuMeter }),
	text("SkuPriceDetails", always("")),
	text("SkuPriceId", func(c charge) string { return c.skuPrice }),
	text("x_ExternalId", func(c charge) string { return c.of.ExternalID }),
	text("x_LineId", func(c charge) string { return c.ID }),
	text("x_Plan", func(c charge) string { return c.Plan }),
	text("x_InvoiceStatus", func(c charge) string { return c.of.status() }),
	text("x_Replaces", func(c charge) string { return c.of.Replaces }),
	text("x_ReplacedBy", func(c charge) string { return c.of.replacedBy() }),
	text("x_DueDate", func(c charge) string { return c.of.dueDate() }),
	text("x_PurchaseOrder", func(c charge) string { return c.of.PurchaseOrder }),
	text("x_BuyerAddress", func(c charge) string { return c.of.buyer().Address }),
	text("x_BuyerTaxId", func(c charge) string { return c.of.buyer().TaxID }),
	text("x_SellerAddress", func(c charge) string { return c.seller.Address }),
	text("x_SellerTaxId", func(c charge) string { return c.seller.TaxID }),
}

func writeFOCUS(w io.Writer, b Batch) error {
	return writeTable(w, focusColumns, b, func(s *Statement) (all []charge, err error) {
		for _, e := range s.rows() {
			charges, err := e.charges(b.seller(s))
			if err != nil {
				return nil, err
			}
			all = append(all, charges...)
		}
		return all, nil
	})
}
