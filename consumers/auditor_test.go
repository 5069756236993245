package consumers

import (
	"testing"
	"time"
)

// wantLosses runs the auditor's next round, a minute on.
func (r *rig) wantLosses(a *Auditor, days int) {
	r.t.Helper()
	r.nowUS.Add(auditEvery.Microseconds())
	check(r.t, a.round(r.ctx))
	if got, known := a.DaysWithLosses(); got != days || !known {
		r.t.Fatalf("%d days have losses (known: %v), want %d", got, known, days)
	}
}

func TestTheAuditorNoticesWhatIsLostAfterItWasVerified(t *testing.T) {
	for name, statement := range map[string]string{
		"a deleted record":    `DELETE FROM records WHERE seq = 7`,
		"an edited record":    `ALTER TABLE records UPDATE bytes = 0 WHERE seq = 7 SETTINGS mutations_sync = 1`,
		"a dropped partition": `ALTER TABLE records DROP PARTITION ID '20150517'`,
	} {
		t.Run(name, func(t *testing.T) {
			r := onSQLite(t)
			r.deliver(r.hour("a").messages...)
			r.wantGaps(may)
			auditor := NewAuditor(r.Books)
			if _, known := auditor.DaysWithLosses(); known {
				t.Error("the count is known before any audit")
			}
			r.wantLosses(auditor, 0)
			r.sql(statement)
			r.wantLosses(auditor, 1)
			r.wantLosses(NewAuditor(r.Books), 1) // as after a restart, or in another process
			r.waive("a")
			r.wantLosses(auditor, 0)
		})
	}
}

func TestTheAuditorCoversThePresentDayAndLeavesOutWhatIsOnItsWay(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.nowUS.Store(may17.Add(40 * time.Minute).UnixMicro())
		w, auditor := r.stream("a"), NewAuditor(r.Books)
		w.addMinutes(20)
		w.seal()
		w.addMinutes(20)
		w.seal()
		r.deliver(without(w.messages, 25, 30)...) // the spool still has these
		_, err := r.settle(r.ctx)
		check(t, err)
		r.wantVerified("a", 20)
		r.wantLosses(auditor, 0)

		r.sql(`DELETE FROM records WHERE seq = 18`)
		r.wantLosses(auditor, 1)
		r.deliver(w.messages[17]) // as a restore would
		r.wantLosses(auditor, 0)
	})
}

func TestTheAuditorNoticesTheLostRollupsOfAFrozenDay(t *testing.T) {
	r := onSQLite(t)
	r.deliver(r.hour("a").messages...)
	frozen, err := r.Retire(r.ctx, func(Range) bool { return true })
	if err != nil || len(frozen) != 1 {
		t.Fatalf("retention froze %v (%v), want one day", frozen, err)
	}
	auditor := NewAuditor(r.Books)
	r.wantLosses(auditor, 0)
	r.sql(`TRUNCATE TABLE rollups`)
	r.wantLosses(auditor, 1)
}
