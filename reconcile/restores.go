package reconcile

import (
	"strings"

	"github.com/tollbook/tollbook/billing"
)

// restoreExceptions reports a restore that is unconfirmed, and the numbers that
// restores have lost. What those documents were for is lost with them, so they
// are reported for every period that had begun by then.
func (r *Report) restoreExceptions(n billing.Numbering, beganUS int64) {
	if !n.Confirmed {
		r.note(true, Restored, "Invoices and credit notes may have been issued that the ledger lacks: "+n.Restores[len(n.Restores)-1].String()+".",
			"Look up the last numbers in the system that takes the invoices, and run `tollbook bill confirm`.")
		return
	}
	var losses []string
	for _, restore := range n.Restores {
		if len(restore.Lost) > 0 && beganUS < restore.ConfirmedAt.UnixMicro() {
			losses = append(losses, "Issued before a restore, and no longer held: "+restore.LostNumbers()+", as "+restore.ConfirmedBy+" confirmed after "+restore.String()+".")
		}
	}
	r.note(len(losses) > 0, Restored, strings.Join(losses, " "),
		"They are in no figure here. If any is for this period, its tenant may be billed or credited twice: cancel one of the two in the system that takes the invoices.")
}
