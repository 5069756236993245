package billing

import (
	"cmp"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
)

// invoicing returns the present settings for all invoices. It is never nil.
func (h *configHistory) invoicing() *rules.Invoicing {
	if s := h.settings.latest(); s != nil && s.Invoicing != nil {
		return s.Invoicing
	}
	return &noInvoicing
}

var noInvoicing rules.Invoicing

// address gives an invoice the seller's and the tenant's present details.
func (h *configHistory) address(inv *Invoice) {
	if seller := h.invoicing().Seller; seller != nil {
		inv.Seller = tidy(*seller)
	}
	t := h.tenants[inv.Tenant].latest()
	if t == nil {
		return
	}
	if inv.Name, inv.ExternalID = t.Name, t.ExternalID; t.Invoicing == nil {
		return
	}
	if inv.PurchaseOrder = t.Invoicing.PurchaseOrder; t.Invoicing.Party != (rules.Party{}) {
		inv.Buyer = tidy(t.Invoicing.Party)
		inv.Buyer.Name = cmp.Or(inv.Buyer.Name, t.Name, inv.Tenant)
	}
}

// tidy drops the line end that a YAML block leaves after an address.
func tidy(p rules.Party) *rules.Party {
	p.Address = strings.ReplaceAll(strings.TrimSpace(p.Address), "\r\n", "\n")
	return &p
}

// dueDate counts the days to pay from the tenant's date at the time of issue.
func (h *configHistory) dueDate(inv *Invoice, issued time.Time, zone *time.Location) civil.Date {
	days := h.invoicing().DaysToPay
	if t := h.tenants[inv.Tenant].latest(); t != nil && t.Invoicing != nil {
		days = cmp.Or(t.Invoicing.DaysToPay, days)
	}
	return civil.DateOf(issued.In(zone)).Plus(*cmp.Or(days, new(rules.DefaultDaysToPay)))
}

// BuyerName is the name that the invoice is addressed to.
func (inv *Invoice) BuyerName() string {
	if inv.Buyer != nil {
		return inv.Buyer.Name
	}
	return cmp.Or(inv.Name, inv.Tenant)
}
