package proof_test

import (
	"testing"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/consumers/proof"
)

// wantLosses runs the auditor's next round, a minute on.
func wantLosses(r *consumerstest.Rig, a *proof.Auditor, days int) {
	r.T.Helper()
	r.NowUS.Add(time.Minute.Microseconds())
	check(r.T, a.Round(r.Ctx))
	if got, known := a.DaysWithLosses(); got != days || !known {
		r.T.Fatalf("%d days have losses (known: %v), want %d", got, known, days)
	}
}

func TestTheAuditorNoticesWhatIsLostAfterItWasVerified(t *testing.T) {
	for name, statement := range map[string]string{
		"a deleted record":    `DELETE FROM records WHERE seq = 7`,
		"an edited record":    `ALTER TABLE records UPDATE bytes = 0 WHERE seq = 7 SETTINGS mutations_sync = 1`,
		"a dropped partition": `ALTER TABLE records DROP PARTITION ID '20150517'`,
	} {
		t.Run(name, func(t *testing.T) {
			r := consumerstest.OnSQLite(t)
			r.Deliver(r.Hour("a").Messages...)
			r.WantGaps(may)
			auditor := proof.NewAuditor(r.Prover)
			if _, known := auditor.DaysWithLosses(); known {
				t.Error("the count is known before any audit")
			}
			wantLosses(r, auditor, 0)
			r.SQL(statement)
			wantLosses(r, auditor, 1)
			wantLosses(r, proof.NewAuditor(r.Prover), 1) // as after a restart, or in another process
			r.Waive("a")
			wantLosses(r, auditor, 0)
		})
	}
}

func TestTheAuditorCoversThePresentDayAndLeavesOutWhatIsOnItsWay(t *testing.T) {
	consumerstest.OnBothStores(t, func(t *testing.T, r *consumerstest.Rig) {
		r.NowUS.Store(may17.Add(40 * time.Minute).UnixMicro())
		w, auditor := r.Stream("a"), proof.NewAuditor(r.Prover)
		w.AddMinutes(20)
		w.Seal()
		w.AddMinutes(20)
		w.Seal()
		r.Deliver(consumerstest.Without(w.Messages, 25, 30)...) // the spool still has these
		_, err := r.Verifier.Round(r.Ctx)
		check(t, err)
		r.WantVerified("a", 20)
		wantLosses(r, auditor, 0)

		r.SQL(`DELETE FROM records WHERE seq = 18`)
		wantLosses(r, auditor, 1)
		r.Deliver(w.Messages[17]) // as a restore would
		wantLosses(r, auditor, 0)
	})
}

func TestTheAuditorNoticesTheLostRollupsOfAFrozenDay(t *testing.T) {
	r := consumerstest.OnSQLite(t)
	r.Deliver(r.Hour("a").Messages...)
	frozen, err := r.Retention.Retire(r.Ctx, func(books.Range) bool { return true })
	if err != nil || len(frozen) != 1 {
		t.Fatalf("retention froze %v (%v), want one day", frozen, err)
	}
	auditor := proof.NewAuditor(r.Prover)
	wantLosses(r, auditor, 0)
	r.SQL(`TRUNCATE TABLE rollups`)
	wantLosses(r, auditor, 1)
}
