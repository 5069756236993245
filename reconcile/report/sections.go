package report

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
)

func exceptions(r *reconcile.Report) *Table {
	t := &Table{Name: "exceptions", Title: "Exceptions", IfEmpty: "None.", Keys: 1, Columns: []Column{
		column("kind", "Kind"), column("outcome", "Outcome"), column("detail", "Finding"), column("action", "What to do"),
	}}
	for _, e := range r.Exceptions {
		t.add(text(e.Kind), text(outcomeOf(e)).badIf(e.Fails), text(e.Detail), text(e.Action))
	}
	return t
}

func checks(all []Check) *Table {
	t := &Table{Name: "checks", Title: "Checks", Keys: 1, Columns: []Column{column("check", "Check"), column("outcome", "Outcome"), column("answer", "Result")}}
	for _, c := range all {
		t.add(text(c.Name), text(c.Outcome).badIf(c.Outcome == Fail), text(c.Answer))
	}
	return t
}

func money(r *reconcile.Report) *Table {
	t := &Table{Name: "money", Title: "Money", IfEmpty: "No tenant has a price in this period.", Keys: 1, transposed: true, Columns: []Column{
		column("currency", "Currency"),
		column("invoiced", "Invoiced for the period"), column("corrections", "Plus corrections on later invoices"),
		column("recomputed", "Less recomputed from the records"), total("difference", "Difference"),
		column("pending", "Plus corrections due on the next invoice"), total("unexplained", "Unexplained"),
		optional("carried", "Earlier periods' corrections on these invoices"), column("credits", "Credit notes"),
		total("net", "Invoice totals, less credit notes"), optional("open", "Not yet invoiced (provisional)"),
	}}
	if r.Billing == nil {
		t.IfEmpty = "Money is reconciled only for a period."
	} else if n := len(r.Coverage.Frozen); n > 0 {
		t.Note = "Retention has dropped the raw records of " + human.Count(n, "day") + ". Their frozen rollups stand in for them."
	}
	for _, m := range r.Money {
		t.add(text(m.Currency), amount(m.Invoiced), amount(m.Corrections), amount(m.Recomputed), amount(m.Difference),
			amount(m.Pending), amount(m.Unexplained).mustBeZero(), amount(m.Carried), amount(m.Credits), amount(m.Net), amount(m.Open))
	}
	insert := func(before string, c Column, of func(reconcile.Money) string) {
		if !slices.ContainsFunc(r.Money, func(m reconcile.Money) bool { return of(m) != "" }) {
			return
		}
		at := slices.IndexFunc(t.Columns, func(c Column) bool { return c.Name == before })
		t.Columns = slices.Insert(t.Columns, at, c)
		for i, m := range r.Money {
			t.Rows[i].Cells = slices.Insert(t.Rows[i].Cells, at, amount(of(m)))
		}
	}
	insert("carried", column("discounts", "Discounts, already off what was invoiced"), func(m reconcile.Money) string { return m.Discounts })
	insert("carried", column("commitments", "True-ups of commitments on these invoices"), func(m reconcile.Money) string { return m.Commitments })
	if slices.ContainsFunc(r.Money, func(m reconcile.Money) bool { return m.Prepaid != "" }) {
		net := slices.IndexFunc(t.Columns, func(c Column) bool { return c.Name == "net" })
		t.Columns = append(slices.Insert(t.Columns, net, column("prepaid", "Paid from balances on these invoices")),
			column("drawn", "Drawn from balances for the period"), column("rounding", "Plus rounding"), total("paid", "Paid from balances for the period"))
		for i, m := range r.Money {
			t.Rows[i].Cells = append(slices.Insert(t.Rows[i].Cells, net, amount(m.Prepaid)), amount(m.Drawn), amount(m.Rounding), amount(m.Paid))
		}
	}
	if slices.ContainsFunc(r.Money, func(m reconcile.Money) bool { return m.Voided != "" }) {
		t.Columns = append(t.Columns, column("voided", "Voided, and in no other figure"))
		for i, m := range r.Money {
			t.Rows[i].Cells = append(t.Rows[i].Cells, amount(m.Voided))
		}
	}
	return t
}

func control(r *reconcile.Report) *Table {
	t := &Table{Name: "control", Title: "Control totals", Keys: 1, transposed: true}
	t.add()
	line := func(c Column, value Cell) {
		t.Columns, t.Rows[0].Cells = append(t.Columns, c), append(t.Rows[0].Cells, value)
	}
	line(column("unit", "Unit"), Cell{Kind: Text, Exact: "records", Shown: "Records"})
	c := reconcile.Control{
		Records: r.Totals.Records, Denied: r.Totals.Denied, Shed: r.Totals.Shed, NotBillable: r.Totals.NotBillable,
		Awaited: r.Totals.Awaited, Copies: r.Totals.Copies, Unexplained: r.Unexplained,
	}
	if r.Billing != nil {
		c = r.Billing.Control
		t.Note = "From three sources: all records by the streams' seals, what was invoiced by the rollups that the invoices pinned, and the rest by the raw records."
	}
	if r.Billing != nil && r.Tenant != "" {
		t.Note = strings.Replace(t.Note, "streams' seals", "usage totals", 1)
	} else if r.Tenant == "" && r.Billing == nil {
		c.Records += uint64(r.Unexplained)
	}
	line(total("records", "All records"), count(c.Records))
	line(optional("other_periods", "In another of the tenant's periods"), count(c.OtherPeriods))
	line(column("denied", "Denied"), count(c.Denied))
	line(column("shed", "Shed"), count(c.Shed))
	line(column("not_billable", "Allowed, not billable"), count(c.NotBillable))
	if c.Awaited > 0 {
		line(column("awaited", "Behind another proxy, and billed by their outcomes"), count(c.Awaited))
	}
	if c.Copies > 0 {
		line(column("copies", "Copies of an earlier event"), count(c.Copies))
	}
	if c.Excluded > 0 {
		line(column("excluded", "Excluded from billing"), count(c.Excluded))
	}
	if r.Billing == nil {
		line(column("billable", "Billable"), count(r.Totals.Billable))
	} else {
		line(optional("open", "Billable, period not closed"), count(c.Open))
		line(optional("late", "Arrived after the close, on no invoice"), count(c.Late))
		if c.Voided > 0 {
			line(column("voided", "On a void invoice that was not issued again"), count(c.Voided))
		}
		line(optional("unpriced", "On a plan with no price"), count(c.Unpriced))
		line(column("included", "Included in the plan"), count(c.Included))
		line(column("billed", "Billed"), count(c.Billed))
	}
	line(total("unexplained", "Unexplained"), count(c.Unexplained).mustBeZero())
	if counted := r.Totals.CountedDenied + r.Totals.CountedShed; counted > 0 {
		line(column("counted", "Also refused in floods, and counted with no record"), count(counted))
	}
	if c.Awaited > 0 {
		line(column("missing_outcomes", "Behind another proxy, with no outcome and not billed"), count(r.MissingOutcomes))
	}
	return t
}

func completeness(r *reconcile.Report) *Table {
	p := &r.Proof
	t := &Table{Name: "completeness", Title: "Completeness", Keys: 1, transposed: true, Columns: []Column{
		column("unit", "Unit"), column("records", "Records"), column("streams", "Streams"), column("gaps", "Gaps"), column("unclean", "Unclean endings"),
		column("waivers", "Waivers"), column("dead_letters", "Dead letters"), column("quarantined", "Quarantined records"),
		column("frozen_days", "Days whose raw records were dropped"),
	}}
	t.Note = "The proof covers all tenants, up to " + moment(p.ThroughUS) + "."
	if p.FromUS > 0 {
		t.Note = "The proof covers all tenants, from " + moment(p.FromUS) + " to " + moment(p.ThroughUS) + "."
	}
	t.add(Cell{Kind: Text, Exact: "count", Shown: "Count"}, count(p.Records), count(p.Streams), count(len(p.Gaps)).mustBeZero(), count(len(p.Unclean)),
		count(len(p.Waivers)), count(p.DeadLetters), count(p.Quarantined), count(len(r.Coverage.Frozen)))
	return t
}

func streams(r *reconcile.Report) *Table {
	t := &Table{Name: "streams", Title: "Gaps, waivers and unclean endings", IfEmpty: "None.", Keys: 3, Columns: []Column{
		column("finding", "Finding"), optional("stream", "Stream"), optional("from_seq", "From seq"), optional("to_seq", "To seq"),
		optional("node", "Node"), optional("cause", "Cause"), column("detail", "Detail"),
	}}
	seq := func(n uint64) Cell {
		if n == 0 {
			return Cell{}
		}
		return count(n)
	}
	gaps := func(finding string, gaps []proof.Gap) {
		for _, g := range gaps {
			t.add(text(finding).badIf(finding == "gap"), text(g.Stream), seq(g.FromSeq), seq(g.ToSeq), text(g.Node), text(g.Cause), text(g.Detail))
		}
	}
	gaps("gap", r.Proof.Gaps)
	// Lost streams have a table of their own.
	lost := map[string]bool{}
	for _, w := range r.Proof.Waivers {
		if w.Lost != nil && w.Lost.Overlaps(r.Proof.Range) {
			lost[w.Stream] = true
			continue
		}
		t.add(text("waiver"), text(w.Stream), Cell{}, seq(w.ThroughSeq), Cell{}, Cell{}, text(fmt.Sprintf("%s, %s: %s", w.Actor, moment(w.TimeUS), w.Reason)))
	}
	gaps("waived", slices.DeleteFunc(slices.Clone(r.Proof.Waived), func(g proof.Gap) bool { return g.Cause == proof.Silent && lost[g.Stream] }))
	for _, s := range r.Proof.Unclean {
		t.add(text("unclean"), text(s.ID), Cell{}, seq(s.Verified.Seq), text(s.Node), Cell{}, text("ended about "+moment(s.WatermarkUS)))
	}
	t.notable = len(t.Rows)
	return t
}

func cutOff(b *reconcile.Billing) *Table {
	t := &Table{
		Name: "cut_off", Title: "Cut-off", IfEmpty: "Nothing arrived after a close.", Keys: 2, Of: b.CutOff.TotalRows, notable: len(b.CutOff.Rows),
		Note: "Records that arrived after their period was closed. The invoice stays as it was, and the next one carries a correction.",
		Columns: []Column{
			column("tenant", "Tenant"), column("currency", "Currency"), column("late_records", "Late records"),
			column("corrections", "Corrected"), column("pending", "Still to correct"), optional("corrected_on", "Corrected on"),
		},
	}
	for _, row := range b.CutOff.Rows {
		t.add(text(row.Tenant), text(row.Currency), count(row.LateRecords), amount(row.Corrections), amount(row.Pending), list(row.CorrectedOn))
	}
	return t
}

func uncharged(b *reconcile.Billing) *Table {
	t := &Table{
		Name: "uncharged", Title: "Usage on no line", IfEmpty: "None.", Keys: 4, Note: "Meters that no charge prices, and records in which a meter could not be read.",
		Columns: []Column{
			column("cause", "Cause"), column("meter", "Meter"), optional("event", "Event"), optional("dimensions", "Dimensions"),
			optional("quantity", "Quantity"), optional("records", "Records"),
		},
	}
	for _, u := range b.Unpriced {
		t.add(text("unpriced"), text(u.Meter), text(u.Event), text(human.Pairs(u.Dimensions)), amount(u.Quantity.String()), Cell{})
	}
	for _, meter := range slices.Sorted(maps.Keys(b.Unread)) {
		t.add(text("unread"), text(meter), Cell{}, Cell{}, Cell{}, count(b.Unread[meter]))
	}
	t.notable = len(t.Rows)
	return t
}

func credits(b *reconcile.Billing) *Table {
	t := &Table{Name: "credits", Title: "Credit notes", IfEmpty: "None.", Keys: 1, Of: b.TotalCreditNotes, notable: len(b.CreditNotes), Columns: []Column{
		column("number", "Number"), column("invoice", "Invoice"), column("tenant", "Tenant"), column("currency", "Currency"), column("amount", "Amount"),
		column("issued_at", "Issued"), column("actor", "By"), column("reason", "Reason"),
	}}
	for _, n := range b.CreditNotes {
		if n.Void {
			n.Number += " (void)"
		}
		t.add(text(n.Number), text(n.Invoice), text(n.Tenant), text(n.Currency), amount(n.Amount), text(moment(n.IssuedAt.UnixMicro())), text(n.Actor), text(n.Reason))
	}
	return t
}

func tenants(b *reconcile.Billing) *Table {
	t := &Table{
		Name: "tenants", Title: "Tenants", Note: "Those with faults first, then the largest in each currency.", IfEmpty: "None with a price.", Keys: 2, Of: b.TotalRows,
		Columns: []Column{
			column("tenant", "Tenant"), column("currency", "Currency"), optional("invoice", "Invoice"), column("invoiced", "Invoiced"),
			optional("corrections", "Corrections"), column("recomputed", "Recomputed"), optional("pending", "Pending"), column("unexplained", "Unexplained"),
			optional("carried", "Earlier periods"), optional("credits", "Credit notes"), optional("open", "Not yet invoiced"), optional("void_invoices", "Void invoices"),
			optional("faults", "Faults"), optional("commitments", "True-ups"), optional("prepaid", "Paid from balance"), column("net", "Net"), optional("name", "Name"),
		},
	}
	for _, row := range b.Rows {
		t.notable += min(len(row.Faults), 1)
		t.add(text(row.Tenant), text(row.Currency), text(row.Invoice), amount(row.Invoiced), amount(row.Corrections), amount(row.Recomputed), amount(row.Pending),
			amount(row.Unexplained).mustBeZero(), amount(row.Carried), amount(row.Credits), amount(row.Open), list(row.VoidInvoices), list(row.Faults).mustBeZero(),
			amount(row.Commitments), amount(row.Prepaid), amount(row.Net), text(row.Name))
	}
	return t
}

func sheds(r *reconcile.Report) *Table {
	t := &Table{
		Name: "sheds", Title: "Sheds by tier", Note: "Under overload, free callers are shed first and enterprise callers last. An outage that keeps a ceiling from being checked sheds any tier.", IfEmpty: "No records.", Keys: 1,
		Columns: []Column{column("tier", "Tier"), column("records", "Records"), column("shed", "Shed"), column("share", "Share")},
	}
	for _, tier := range r.Tiers {
		name := Cell{Kind: Text, Exact: tier.Tier, Shown: cmp.Or(tier.Tier, "(unknown caller)")}
		t.add(name, count(tier.Records), count(tier.Shed+tier.CountedShed), fraction(tier.ShedShare()))
	}
	return t
}

func days(r *reconcile.Report) *Table {
	t := &Table{Name: "days", Title: "Records by day", Note: "Days are in UTC.", IfEmpty: "No records.", Keys: 1, Columns: []Column{
		column("day", "Day"), column("records", "Records"), column("billable", "Billable"), column("not_billable", "Not billable"),
		column("denied", "Denied"), column("shed", "Shed"), optional("awaited", "Awaited an outcome"), optional("copies", "Copies of events"),
	}}
	for _, d := range r.Days {
		t.add(text(d.Day), count(d.Records), count(d.Billable), count(d.NotBillable), count(d.Denied), count(d.Shed), count(d.Awaited), count(d.Copies))
	}
	return t
}
