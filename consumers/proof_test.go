package consumers

import (
	"database/sql"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestWholeStreamsAreComplete(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.wantGaps(may)
		backwards := slices.Concat(r.hour("a").messages, r.hour("b").messages)
		slices.Reverse(backwards)
		r.deliver(backwards[:40]...)
		r.deliver(backwards[40:]...)
		if p := r.wantGaps(may); p.Records != 120 || p.Streams != 2 {
			t.Errorf("proved %d records of %d streams", p.Records, p.Streams)
		}
		if p := r.wantGaps(between(may17.Add(time.Minute), may17.Add(16*time.Minute))); p.Records != 60 {
			t.Errorf("two quarter hours have %d records", p.Records)
		}
		r.wantVerified("a", 60)
		r.wantRequests(120)
	})
}

func TestMissingRecordsAreNamedUntilTheyArrive(t *testing.T) {
	onBothStores(t, func(_ *testing.T, r *rig) {
		w := r.hour("a")
		r.deliver(without(w.messages, 28, 33)...)
		r.wantGaps(may, "a missing 28-32")
		r.wantGaps(between(may17, may17.Add(15*time.Minute)))
		r.wantVerified("a", 20)
		r.deliver(w.messages...)
		r.wantGaps(may)
		r.wantVerified("a", 60)
	})
}

func TestTamperingAfterAProofIsNamed(t *testing.T) {
	const forge = `INSERT INTO records SELECT * REPLACE (WHAT) FROM (SELECT * FROM records WHERE seq = 7)`
	for name, c := range map[string]struct{ statement, gap string }{
		"delete":          {`DELETE FROM records WHERE seq = 7`, "a missing 7-7"},
		"delete the last": {`ALTER TABLE records DELETE WHERE seq = 60 SETTINGS mutations_sync = 1`, "a missing 60-60"},
		"alter units":     {`ALTER TABLE records UPDATE units = 9 WHERE seq = 7 SETTINGS mutations_sync = 1`, "a altered 7-7"},
		"alter the route": {`ALTER TABLE records UPDATE api = 'GET /free' WHERE seq = 7 SETTINGS mutations_sync = 1`, "a altered 7-7"},
		"forge a seq":     {strings.Replace(forge, "WHAT", "61 AS seq", 1), "a unsealed 61-61"},
		"forge a stream":  {strings.Replace(forge, "WHAT", "'ghost' AS stream", 1), "ghost unregistered 7-7"},
		"forge a new day": {strings.Replace(forge, "WHAT", "61 AS seq, quarter + 86400 AS quarter", 1), "a unsealed 61-61"},
		"R8 detach":       {`ALTER TABLE records DETACH PART 'NAME'`, "a missing 1-60"},
		"R8 drop":         {`ALTER TABLE records DROP PART 'NAME'`, "a missing 1-60"},
	} {
		t.Run(name, func(t *testing.T) {
			r := onSQLite(t)
			r.deliver(r.hour("a").messages...)
			r.wantGaps(may)
			var part string
			check(t, r.warehouse.QueryRow(r.ctx, `SELECT any(_part) FROM records`).Scan(&part))
			r.sql(strings.Replace(c.statement, "NAME", part, 1))
			r.wantGaps(may, c.gap)
			r.wantGaps(may, c.gap)
		})
	}
}

func TestRecordAlteredInTransitIsNamed(t *testing.T) {
	r := onSQLite(t)
	w := r.hour("a")
	w.records[16].Tenant = "fabrikam"
	w.messages[16] = recordMessage(w.records[16])
	r.deliver(w.messages...)
	r.wantGaps(may, "a altered 16-30")
	r.wantVerified("a", 0)
}

func TestTamperedRollupIsReportedThenRebuilt(t *testing.T) {
	r := onSQLite(t)
	r.deliver(r.hour("a").messages...)
	r.wantGaps(may)
	r.sql(`ALTER TABLE rollups UPDATE units = units + 1 WHERE 1 SETTINGS mutations_sync = 1`)
	r.wantGaps(may, " rollup 0-0")
	r.wantGaps(may)
	r.wantRequests(60)
}

func TestDroppedSealAndSilence(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		dropped, silent := r.hour("dropped"), r.hour("silent")
		r.deliver(without(dropped.messages, 41, 42)...)
		r.deliver(silent.messages[:50]...)
		p := r.wantGaps(may, "dropped missing_seal 21-40", "silent silent 41-0")
		if p.Gaps[1].Node != "gw-silent" {
			t.Errorf("the gap names node %q", p.Gaps[1].Node)
		}
		// Both have sealed past the first quarter hour, and neither existed in April.
		r.wantGaps(between(may17, may17.Add(15*time.Minute)))
		r.wantGaps(between(may17.AddDate(0, -1, 0), may17))

		r.waive("dropped")
		r.waive("silent")
		if p := r.wantGaps(may); len(p.Waivers) != 2 || len(p.Waived) == 0 || p.Records != 108 {
			t.Errorf("after the waivers: %+v", p)
		}
		r.wantRequests(108)

		// A stream that speaks again must be proven again.
		r.deliver(silent.messages[:63]...)
		r.wantGaps(may, "silent silent 61-0")
		r.deliver(silent.messages...)
		r.wantGaps(may)
	})
}

func TestTwoSealsUnderOneNumberAreNamed(t *testing.T) {
	onBothStores(t, func(_ *testing.T, r *rig) {
		// The second seal 1 is what a recovery writes that has forgotten the first.
		fork := func(w *writer) {
			w.sealed = schemas.Verified{}
			w.seal(final)
			r.deliver(w.messages...)
		}
		pending, verified := r.stream("pending"), r.stream("verified")
		for _, w := range []*writer{pending, verified} {
			w.addMinutes(5)
			w.seal()
			r.deliver(w.messages...)
			r.deliver(w.messages...)
		}
		fork(pending)
		r.wantGaps(may, "pending forked 6-0", "verified silent 6-0")
		fork(verified)
		r.wantGaps(may, "pending forked 6-0", "verified forked 6-0")
		r.waive("pending")
		r.waive("verified")
		r.wantGaps(may)
	})
}

func TestWaiverCoversOnlyWhatWasLostBeforeIt(t *testing.T) {
	r := onSQLite(t)
	w := r.stream("a")
	w.addMinutes(5)
	w.seal()
	r.deliver(without(w.messages, 2, 3)...)
	r.waive("a")
	r.wantVerified("a", 5)
	w.messages = nil
	w.addMinutes(5)
	w.seal(final)
	r.deliver(without(w.messages, 2, 3)...)
	if p := r.wantGaps(may, "a missing 8-8"); len(p.Waived) != 1 || p.Waived[0].FromSeq != 3 {
		t.Errorf("waived %+v", p.Waived)
	}
}

func TestWaiverAndItsAuditAreOneTransaction(t *testing.T) {
	r := onSQLite(t)
	r.stream("a")
	refuse := func(*sql.Tx, Waiver) error { return errors.New("no audit") }
	if _, err := r.Waive(r.ctx, "a", "ops", "why", refuse); err == nil {
		t.Error("a waiver stood without its audit entry")
	}
	r.wantGaps(may, "a silent 1-0")
	if _, err := r.Waive(r.ctx, "typo", "ops", "why", refuse); !errors.Is(err, ErrUnknownStream) {
		t.Errorf("waiving an unknown stream: %v", err)
	}
}

func TestLateRegistration(t *testing.T) {
	r := onSQLite(t)
	w := &writer{id: "late"}
	w.addMinutes(20)
	w.seal(final)
	r.deliver(w.messages[20:]...)
	r.wantGaps(may, "late unregistered 1-20")
	r.deliver(w.messages...)
	r.wantGaps(may, "late unregistered 1-20")
	r.stream("late")
	r.wantGaps(may)
}

func TestWhatSealsDeclareIsShown(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		w := r.stream("a")
		w.addMinutes(3)
		w.seal(func(s *schemas.Seal) { s.Unrecorded, s.Refused = 7, 2 })
		w.addMinutes(2)
		w.seal(final, func(s *schemas.Seal) {
			s.Unclean, s.ToSeq, s.Damaged = true, 7, []schemas.SeqRange{{FromSeq: 6, ToSeq: 7}}
		})
		r.deliver(w.messages...)
		p := r.wantGaps(may, "a damaged 6-7", "a unrecorded 0-0")
		if len(p.Unclean) != 1 || p.Unclean[0].Refused != 2 {
			t.Errorf("unclean endings: %+v", p.Unclean)
		}
		r.waive("a")
		if p := r.wantGaps(may); len(p.Unclean) != 1 || len(p.Waivers) != 1 {
			t.Errorf("a complete proof hides its unclean ending or waiver: %+v", p)
		}
		if p := r.wantGaps(between(may17.AddDate(0, 0, 1), may17.AddDate(0, 0, 2))); len(p.Unclean)+len(p.Waivers) != 0 {
			t.Errorf("another day shows them: %+v", p)
		}
	})
}

func TestOpenQuarterIsProvenUpToNow(t *testing.T) {
	r := onSQLite(t)
	w := r.stream("a")
	w.addMinutes(6)
	w.seal()
	w.addMinutes(2)
	r.deliver(w.messages...)
	r.nowUS.Store(may17.Add(4 * time.Minute).UnixMicro())
	if p := r.wantGaps(may); p.ThroughUS >= may17.Add(5*time.Minute).UnixMicro() {
		t.Errorf("the proof claims to reach %s", formatUS(p.ThroughUS))
	}
	r.sql(`DELETE FROM records WHERE seq = 2`)
	r.wantGaps(may, "a missing 2-2")
}

func TestR5OneIdentityWithTwoContents(t *testing.T) {
	for name, edit := range map[string]func(*schemas.Record){
		"units":  func(r *schemas.Record) { r.Units = 50 },
		"tenant": func(r *schemas.Record) { r.Tenant = "fabrikam" },
		"day":    func(r *schemas.Record) { r.TimeUS += dayUS },
	} {
		t.Run(name, func(t *testing.T) {
			r := onSQLite(t)
			w := r.hour("a")
			r.deliver(w.messages...)
			r.wantGaps(may)
			twin := w.records[6]
			edit(&twin)
			r.deliver(recordMessage(twin))
			r.sql(`OPTIMIZE TABLE records FINAL`)

			// Nobody has to ask for a proof.
			r.nowUS.Add(time.Minute.Microseconds())
			check(t, r.rollQuiet(r.ctx))
			r.wantRequests(60)
			r.wantGaps(may, "a conflict 7-7")
			r.wantGaps(wholeDay(dayOf(may17.UnixMicro())), "a conflict 7-7")
			r.waive("a")
			r.wantGaps(may)
			r.wantRequests(60)
		})
	}
}

func TestR5ConflictBeforeTheSealDoesNotHoldTheSpool(t *testing.T) {
	r := onSQLite(t)
	w := r.hour("a")
	r.deliver(w.messages...)
	twin := w.records[6]
	twin.Units = 50
	r.deliver(recordMessage(twin))
	r.wantGaps(may, "a conflict 7-7")
	r.wantGaps(may, "a conflict 7-7")
	r.wantVerified("a", 60)
	r.wantRequests(60)
}

func TestRecordsWhoseConsumerDiedAfterItsInsertAreCounted(t *testing.T) {
	r := onSQLite(t)
	w := r.stream("a")
	w.addMinutes(20)
	w.seal(final)
	check(t, r.insertRecords(r.ctx, slices.Values([][]schemas.Record{w.records})))
	r.deliver(w.messages[20:]...)
	_, err := r.settle(r.ctx)
	check(t, err)
	r.wantVerified("a", 20)
	r.wantRequests(20)
}

func TestProofRereadsOnlyWhatChanged(t *testing.T) {
	r := onSQLite(t)
	r.deliver(r.hour("a").messages...)
	first := r.wantGaps(may)

	w := r.stream("b")
	w.add(may17.Add(20 * time.Minute))
	w.seal(final)
	r.deliver(w.messages...)
	r.sql(`OPTIMIZE TABLE records FINAL`)
	second := r.wantGaps(may)
	for i, q := range second.quarters {
		if changed := q.generation != first.quarters[i].generation; changed != (i == 1) {
			t.Errorf("quarter %d went from generation %d to %d", i, first.quarters[i].generation, q.generation)
		}
	}
	kept, err := r.rolledTotals(r.ctx, first.quarters)
	if start := first.quarters[1].startUS; err != nil || kept[start] != first.totals[start] {
		t.Errorf("the earlier generation changed: %+v, %v", kept, err)
	}

	// With nothing changed, the proof needs no raw record at all.
	r.sql(`DROP VIEW counted_records`)
	r.wantGaps(may)
}

func TestRetention(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		whole, broken := r.hour("a"), r.stream("b")
		broken.add(may17.AddDate(0, 0, 1))
		broken.add(may17.AddDate(0, 0, 1))
		broken.seal(final)
		r.deliver(slices.Concat(whole.messages, broken.messages[1:])...)
		retire := func(before time.Time, want int) {
			t.Helper()
			if frozen, err := r.Retire(r.ctx, Range{0, before.UnixMicro()}.holds); err != nil || len(frozen) != want {
				t.Fatalf("froze %v (%v), want %d days", frozen, err, want)
			}
		}
		wantRaw := func(want uint64) {
			t.Helper()
			var raw uint64
			if err := r.warehouse.QueryRow(r.ctx, `SELECT count() FROM records`).Scan(&raw); err != nil || raw != want {
				t.Fatalf("%d raw records (%v), want %d", raw, err, want)
			}
		}
		retire(may17, 0)
		retire(may17.AddDate(0, 1, 0), 1) // the 18th is not complete
		wantRaw(1)
		r.wantGaps(may, "b missing 1-1")
		r.waive("b")
		retire(may17.AddDate(0, 1, 0), 1)
		if p := r.wantGaps(may); p.Records != 61 || len(p.Waived) != 1 {
			t.Errorf("the frozen proof is %+v", p)
		}

		late := r.hour("late")
		r.deliver(slices.Concat(whole.messages, late.messages)...)
		if p := r.wantGaps(may); p.Quarantined != 60 || p.DeadLetters != 0 {
			t.Errorf("%d quarantined and %d dead letters, want the late stream's 60 alone", p.Quarantined, p.DeadLetters)
		}
		r.wantVerified("late", 60)
		r.wantRequests(61)
		retire(may17.AddDate(0, 1, 0), 0)
		wantRaw(0)

		if _, err := r.Usage(r.ctx, UsageQuery{Filter: Filter{Range: between(may17, may17.Add(time.Minute))}}); !errors.Is(err, ErrBadQuery) {
			t.Errorf("a minute of a frozen day: %v", err)
		}
		r.sql(`DELETE FROM rollups WHERE requests = 1`)
		r.wantGaps(may, " rollup 0-0")
	})
}

func TestNewerWarehouseIsRefused(t *testing.T) {
	r := onSQLite(t)
	r.sql(`INSERT INTO schema_versions VALUES (99)`)
	if _, err := Open(r.ctx, r.warehouse, r.control, Options{}); !errors.Is(err, ErrNewerWarehouse) {
		t.Errorf("got %v", err)
	}
}

func TestADayLargerThanTheServerWouldDropIsRetired(t *testing.T) {
	r := newRig(t, testengines.ClickHouse(t)+"?max_partition_size_to_drop=1", testengines.SQLite(t))
	r.deliver(r.hour("a").messages...)
	if frozen, err := r.Retire(r.ctx, may.holds); err != nil || len(frozen) != 1 {
		t.Fatalf("froze %v: %v", frozen, err)
	}
}

func TestAProfileThatJoinsWithNullsChangesNoProof(t *testing.T) {
	r := newRig(t, testengines.ClickHouse(t)+"?join_use_nulls=1", testengines.SQLite(t))
	stranger := &writer{id: "b"}
	stranger.addMinutes(2)
	r.deliver(stranger.messages...)
	r.wantGaps(may, "b unregistered 1-2")
}

func TestAControlStoreRestoredToBeforeARollupDoublesNothing(t *testing.T) {
	onBothStores(t, func(t *testing.T, r *rig) {
		r.deliver(r.hour("a").messages...)
		for range 2 {
			// The control store is as it stood before any rollup, whatever the warehouse holds.
			for _, statement := range []string{`UPDATE generations SET latest = 0`, `UPDATE quarters SET generation = 0, rolled_changes = 0`} {
				_, err := r.control.ExecContext(r.ctx, statement)
				check(t, err)
			}
			_, err := r.roll(r.ctx, may, func(quarter) bool { return true })
			check(t, err)
			r.wantRequests(60)
		}
	})
}
