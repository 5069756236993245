package report

import (
	"cmp"
	"slices"

	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
)

func rollForwardCells(r reconcile.RollForward) []Cell {
	return []Cell{
		text(r.Currency), amount(r.Opening), amount(r.Granted), amount(r.Spent), amount(r.Expired), amount(r.Revoked), amount(r.Closing),
		amount(r.Remainder).mustBeZero(), amount(r.Gate), amount(r.GateDifference),
	}
}

func rollForward(r *reconcile.Report) *Table {
	t := &Table{
		Name: "roll_forward", Title: "Balances rolled forward", IfEmpty: "No tenant has a balance in this period.", Keys: 1, transposed: true,
		Note: "Amounts are not rounded, and include late records. Gateways count no event or import, and price each unit at its dearest.",
		Columns: []Column{
			column("currency", "Currency"), column("opening", "Opening"), column("granted", "Plus granted"), column("spent", "Less spent"),
			column("expired", "Less expired"), column("revoked", "Less taken back"), total("closing", "Closing"), total("remainder", "Remainder"),
			column("gate", "Spent, as gateways counted it"), column("gate_difference", "Gateways' count less the books'"),
		},
	}
	for _, sum := range cmp.Or(r.Balances, &reconcile.Balances{}).Totals {
		t.add(rollForwardCells(sum)...)
	}
	return t
}

func balances(r *reconcile.Report) *Table {
	b := cmp.Or(r.Balances, &reconcile.Balances{})
	t := &Table{
		Name: "balances", Title: "Balances", IfEmpty: "None.", Keys: 2, Of: b.TotalRows,
		Note: "Those with a remainder or below 0 first, then those that spent most.",
		Columns: []Column{
			column("tenant", "Tenant"), column("currency", "Currency"), column("opening", "Opening"), column("granted", "Granted"), column("spent", "Spent"),
			column("expired", "Expired"), optional("revoked", "Taken back"), column("closing", "Closing"), column("remainder", "Remainder"),
			column("gate", "Gateways' count"), column("gate_difference", "Difference"), optional("causes", "Below 0 because of"),
		},
	}
	for _, row := range b.Rows {
		if len(row.Causes) > 0 || !amount(row.Remainder).Zero() {
			t.notable++
		}
		t.add(slices.Concat([]Cell{text(row.Tenant)}, rollForwardCells(row.RollForward), []Cell{list(row.Causes)})...)
	}
	return t
}

func (d *Document) checkBalances() Check {
	c := Check{"Balances", d.outcome(reconcile.Unbalanced, reconcile.Overdrawn), human.Count(d.Balances.TotalRows, "balance") + " rolled forward", "roll_forward"}
	if c.Outcome != Fail {
		c.Answer += "; no remainder"
	}
	return c
}
