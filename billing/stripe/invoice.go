package stripe

import (
	"context"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	sdk "github.com/stripe/stripe-go/v85"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/internal/human"
)

func (d delivery) sendInvoice(ctx context.Context, push *billing.Push) error {
	inv := &d.Invoice
	customer, whyNone, err := d.findCustomer(ctx, push)
	switch {
	case err != nil:
		return err
	case customer == "" && inv.TotalMinor == 0:
		return d.pushes.Advance(ctx, push, billing.PushSkipped, "", "", "there is nothing to collect, and no customer")
	case customer == "":
		return whyNone
	}
	theirs, err := d.invoicesOf(ctx, customer)
	if err != nil {
		return err
	}
	found := withKey(theirs, d.invoiceKey(), push.StripeID)
	switch {
	case found != nil && found.Status == sdk.InvoiceStatusVoid:
		return obstaclef("it was sent as %s, which is void at Stripe; void it here too, and reissue it if it is owed", found.ID)
	case found == nil || found.Status == sdk.InvoiceStatusDraft:
		if err := d.checkNotBilled(ctx, customer, theirs); err != nil {
			return err
		}
	}
	return d.issue(ctx, push, inv, d.invoiceKey(), customer, found)
}

// findCustomer returns the first of the invoice's possible customers that Stripe has, or else why there is none.
func (d delivery) findCustomer(ctx context.Context, push *billing.Push) (customer string, whyNone obstacle, err error) {
	ids, err := d.pushes.Customers(ctx, &d.Invoice)
	if push.Customer != "" { // a draft has been made for it
		ids = slices.Insert(ids, 0, push.Customer)
	}
	whyNone = "the tenant has no external_id; set it to its Stripe customer"
	for _, id := range ids {
		whyNone = obstacle("Stripe has no customer " + strconv.Quote(id) + "; set the tenant's external_id to its Stripe customer")
		switch c, err := d.client.V1Customers.Retrieve(ctx, id, nil); {
		case err == nil && c.ID == id && !c.Deleted:
			return id, "", nil
		case err != nil && statusOf(err) != http.StatusNotFound:
			return "", "", err
		}
	}
	return "", whyNone, err
}

// invoicesOf lists a customer's invoices, newest first.
func (d delivery) invoicesOf(ctx context.Context, customer string) ([]*sdk.Invoice, error) {
	return all(ctx, d.client.V1Invoices.List(ctx, &sdk.InvoiceListParams{ListParams: longPages(), Customer: &customer}))
}

// withKey returns the invoice that stands for a document, or nil. If there are several, one that is finalised comes before the stored draft, and that before others.
func withKey(invoices []*sdk.Invoice, key, stored string) (found *sdk.Invoice) {
	for _, inv := range invoices {
		switch {
		case inv.Metadata[keyField] != key:
		case inv.Status != sdk.InvoiceStatusDraft:
			return inv
		case found == nil || found.ID != stored:
			found = inv
		}
	}
	return found
}

// checkNotBilled fails if Stripe charges for the tenant's period already: by an invoice that a restore
// lost and whose amounts were different, by a void one that is yet to be undone, or by the export's items.
func (d delivery) checkNotBilled(ctx context.Context, customer string, theirs []*sdk.Invoice) error {
	inv := &d.Invoice
	for _, other := range theirs {
		samePeriod := other.Metadata[tenantField] == inv.Tenant && other.Metadata[periodField] == string(inv.Period) && strings.EqualFold(string(other.Currency), inv.Currency)
		if !samePeriod || other.Status == sdk.InvoiceStatusDraft || other.Status == sdk.InvoiceStatusVoid {
			continue
		}
		if notes, err := d.creditNotesOf(ctx, other.ID); err != nil {
			return err
		} else if leftToCredit(other, notes) > 0 {
			return obstaclef("Stripe bills this period already, with %s for %s; void that there, or credit it in full", other.ID, other.Metadata[invoiceField])
		}
	}
	items, err := all(ctx, d.client.V1InvoiceItems.List(ctx, &sdk.InvoiceItemListParams{
		ListParams: longPages(), Customer: &customer, CreatedRange: &sdk.RangeQueryParams{GreaterThanOrEqual: inv.From.Unix()},
	}))
	for _, item := range items {
		if m := item.Metadata; m[invoiceField] == inv.Number && m[tenantField] == inv.Tenant && m[itemField] == "" {
			return obstaclef("Stripe has its lines already, from `bill export`, such as %s; delete those items there if they are still pending", item.ID)
		}
	}
	return err
}

// issue takes inv to a finalised Stripe invoice. at is how far an earlier try got, or nil.
func (d delivery) issue(ctx context.Context, push *billing.Push, inv *billing.Invoice, key, customer string, at *sdk.Invoice) error {
	if at != nil && at.Status != sdk.InvoiceStatusDraft {
		return d.pushes.Advance(ctx, push, billing.PushSent, customer, at.ID, "")
	}
	// Stripe Tax takes no negative item, so such lines are netted, and an invoice that is below 0 gets no tax.
	taxed := d.Tax && d.Invoice.TotalMinor > 0
	if at != nil {
		taxed = hasAutomaticTax(at)
	}
	items, err := export.StripeInvoiceItems(inv, customer, taxed)
	if err != nil {
		return obstacle(err.Error())
	}
	if at == nil {
		if at, err = d.createDraft(ctx, push, inv, key, customer, taxed); err != nil {
			return err
		}
	}
	if err := d.pushes.Advance(ctx, push, billing.PushWaiting, customer, at.ID, ""); err != nil {
		return err
	}
	if err := d.addMissing(ctx, push, at.ID, items, taxed); err != nil {
		return err
	}
	if at, err = d.client.V1Invoices.Retrieve(ctx, at.ID, nil); err != nil {
		return err
	}
	if got, want := beforeTax(at), export.StripeAmount(inv.TotalMinor, inv.Currency); got != want {
		return obstaclef("the draft %s comes to %d in Stripe's units, not %d, so it has been edited there; undo that, or delete the draft", at.ID, got, want)
	}
	if at.Status == sdk.InvoiceStatusDraft {
		_, err := d.client.V1Invoices.FinalizeInvoice(ctx, at.ID, &sdk.InvoiceFinalizeInvoiceParams{Params: once(push, "finalise", at.ID), AutoAdvance: new(true)})
		if err != nil {
			return err
		}
	}
	return d.pushes.Advance(ctx, push, billing.PushSent, customer, at.ID, "")
}

func (d delivery) createDraft(ctx context.Context, push *billing.Push, inv *billing.Invoice, key, customer string, taxed bool) (*sdk.Invoice, error) {
	params := &sdk.InvoiceCreateParams{
		// With the id of a draft that has been deleted in the key, Stripe does not answer with that one again.
		Params: once(push, "draft", key+push.StripeID), Customer: &customer, Currency: new(strings.ToLower(inv.Currency)),
		AutoAdvance: new(false), PendingInvoiceItemsBehavior: new("exclude"),
		CustomFields: []*sdk.InvoiceCreateCustomFieldParams{customField("Reference", inv.Number)},
		Metadata:     map[string]string{keyField: key, invoiceField: inv.Number, tenantField: inv.Tenant, periodField: string(inv.Period)},
	}
	params.AddUnsetField(sdk.InvoiceCreateParamsUnsetFieldDiscounts) // the customer's coupon would change the total
	if taxed {
		params.AutomaticTax = &sdk.InvoiceCreateAutomaticTaxParams{Enabled: new(true)}
	}
	if inv.PurchaseOrder != "" {
		params.CustomFields = append(params.CustomFields, customField("Purchase order", inv.PurchaseOrder))
	}
	if err := setTerms(params, inv, time.Now()); err != nil {
		return nil, err
	}
	return d.client.V1Invoices.Create(ctx, params)
}

// setTerms has Stripe send an invoice that gives time to pay. It charges any other at once.
func setTerms(params *sdk.InvoiceCreateParams, inv *billing.Invoice, now time.Time) error {
	zone, err := time.LoadLocation(inv.Timezone)
	if err != nil {
		return err
	}
	if inv.DueDate.IsZero() || !inv.DueDate.Midnight(zone).After(inv.IssuedAt) {
		return nil
	}
	params.CollectionMethod = new(string(sdk.InvoiceCollectionMethodSendInvoice))
	// Noon in UTC is the same date in nearly every zone. Stripe takes no due date that has passed.
	if due := inv.DueDate.Midnight(time.UTC).Add(12 * time.Hour); due.After(now.Add(time.Hour)) {
		params.DueDate = new(due.Unix())
	} else {
		params.DaysUntilDue = new(int64(1))
	}
	return nil
}

func customField(name, value string) *sdk.InvoiceCreateCustomFieldParams {
	return &sdk.InvoiceCreateCustomFieldParams{Name: &name, Value: new(human.Shorten(value, 140))}
}

// addMissing adds the items that a draft lacks. Each is made on the draft, so none is ever pending for another invoice to take.
func (d delivery) addMissing(ctx context.Context, push *billing.Push, draft string, items []export.StripeItem, taxed bool) error {
	lines, err := d.linesOf(ctx, draft)
	for i := 0; i < len(items) && err == nil; i++ {
		item, place := items[i].Params, strconv.Itoa(i+1)
		if slices.ContainsFunc(lines, func(l *sdk.InvoiceLineItem) bool { return l.Metadata[itemField] == place }) {
			continue
		}
		item.Metadata[itemField] = place
		params := &sdk.InvoiceItemCreateParams{
			Params: once(push, "item"+place, draft), Invoice: &draft, Customer: &item.Customer, Currency: &item.Currency, Amount: &item.Amount,
			Description: &item.Description, Period: &sdk.InvoiceItemCreatePeriodParams{Start: &item.Period.Start, End: &item.Period.End}, Metadata: item.Metadata,
		}
		if taxed {
			params.TaxBehavior = new("exclusive") // the account's default may be to take the tax out of the amount
		}
		_, err = d.client.V1InvoiceItems.Create(ctx, params)
	}
	return err
}

func (d delivery) linesOf(ctx context.Context, invoice string) ([]*sdk.InvoiceLineItem, error) {
	return all(ctx, d.client.V1Invoices.ListLines(ctx, &sdk.InvoiceListLinesParams{ListParams: longPages(), Invoice: &invoice}))
}

func hasAutomaticTax(inv *sdk.Invoice) bool {
	return inv.AutomaticTax != nil && inv.AutomaticTax.Enabled
}

func beforeTax(inv *sdk.Invoice) int64 {
	total := inv.Subtotal
	for _, discount := range inv.TotalDiscountAmounts {
		total -= discount.Amount
	}
	return total
}

// credited is the sum of an invoice's credit notes, with their tax.
func credited(inv *sdk.Invoice) int64 {
	return inv.PrePaymentCreditNotesAmount + inv.PostPaymentCreditNotesAmount
}
