package report

import (
	"time"

	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/reconcile"
)

// shownLost is how many lost streams the page opens with. The rest are folded away.
const shownLost = 20

func lost(r *reconcile.Report) *Table {
	l := &r.Lost
	t := &Table{Name: "lost", Title: "Lost streams", IfEmpty: "None.", Keys: 2, Of: l.Streams, Columns: []Column{
		column("stream", "Stream"), column("node", "Node"), column("kind", "Kind"), column("from", "From (UTC)"), column("to", "To (UTC)"),
		column("max_records", "Records, at most"), column("basis", "Basis"), optional("worth", "Worth"), optional("currency", "Currency"),
		column("actor", "Waived by"), column("reason", "Reason"), optional("came_back", "Came back"),
	}}
	second := func(us int64) Cell { return text(time.UnixMicro(us).UTC().Format(time.DateTime)) }
	for _, row := range l.Rows {
		var cameBack Cell
		if row.CameBack {
			cameBack = text("yes")
		}
		worth, currency := worthOf(row.Worth)
		t.add(text(row.Stream), text(row.Lost.Node), text(row.Lost.Kind), second(row.Lost.FromUS), second(row.Lost.ToUS),
			count(row.Lost.MaxRecords), text(row.Lost.Basis()), worth, currency, text(row.Actor), text(row.Reason), cameBack)
	}
	if t.notable = min(len(t.Rows), shownLost); l.Streams == 0 {
		return t
	}
	t.Note = "Together they lack at most " + human.Count(l.MaxRecords, "record")
	if len(l.Worth) > 0 {
		t.Note += ", worth about " + l.WorthText() + " at the period's average usage charge for a record"
	}
	t.Note += ". " + proof.Assumption
	return t
}
