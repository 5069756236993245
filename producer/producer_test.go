package producer

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/schemas"
)

func TestConcurrentRecordsOutliveABrokerThatRestartsEmpty(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.opts.MaxBytes = 4 << 20
	r.stalled.Store(true)
	p := r.open()
	var wg conc.WaitGroup
	for range 8 {
		wg.Go(func() { appendMany(t, p, 400) })
	}
	wg.Wait()
	eventually(t, "the first delivery", func() bool { return r.books(p.stream.ID).ToSeq == 3200 })
	r.restartEmpty()
	r.stalled.Store(false)
	appendMany(t, p, 100)
	must(t, p.Drain(r.ctx()))
	must(t, p.Close(r.ctx()))
	left, _ := filepath.Glob(r.opts.Dir + "/*.stream")
	if b := r.books(p.stream.ID); b.ToSeq != 3300 || !b.Final || b.Unclean || len(left) > 0 {
		t.Fatalf("%+v, leaving %v", b, left)
	}
}

func TestAKilledProducerIsRecoveredAndFreedOnlyAfterACheckpoint(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.opts.SealEvery = time.Hour
	killed := r.open()
	if _, err := Open(r.opts); err == nil || !strings.Contains(err.Error(), "in use") {
		t.Fatalf("a second Open gave %v", err)
	}
	appendMany(t, killed, 50)
	killed.sender.stop()
	killed.log.Release()
	must(t, killed.sender.lock.Close())

	var recovered int
	var allow atomic.Bool
	r.opts.Recovered = func(*schemas.Record) { recovered++ }
	r.opts.BeforeFree = func() error {
		if !allow.Load() {
			return errors.New("no checkpoint")
		}
		return nil
	}
	p := r.open()
	must(t, p.Drain(r.ctx()))
	kept, _ := filepath.Glob(r.opts.Dir + "/*.stream")
	allow.Store(true)
	must(t, p.Close(r.ctx()))
	left, _ := filepath.Glob(r.opts.Dir + "/*.stream")
	if b := r.books(killed.stream.ID); b.ToSeq != 50 || !b.Unclean || b.Torn || recovered != 50 || len(kept) != 2 || len(left) != 0 {
		t.Fatalf("%+v; recovered %d, kept %v, left %v", b, recovered, kept, left)
	}
}

func TestAFullSpoolCountsAndUnfills(t *testing.T) {
	t.Parallel()
	for _, policy := range []FullPolicy{Refuse, Serve} {
		r := newRig(t)
		r.opts.MaxBytes, r.opts.WhenFull = 128<<10, policy
		r.stalled.Store(true)
		p := r.open()
		for range 1000 {
			if p.Admit() {
				appendMany(t, p, 1)
			}
		}
		if s := p.Status(); !s.Full || s.UsedBytes > s.MaxBytes {
			t.Errorf("policy %d: %+v", policy, s)
		}
		r.stalled.Store(false)
		eventually(t, "room", func() bool { return !p.Status().Full })
		appendMany(t, p, 1)
		must(t, p.Close(r.ctx()))
		if b := r.books(p.stream.ID); b.ToSeq+b.Refused+b.Unrecorded != 1001 || (b.Refused > 0) != (policy == Refuse) || (b.Unrecorded > 0) != (policy == Serve) {
			t.Errorf("policy %d: %+v", policy, b)
		}
	}
}

func TestAReplicatedKafkaTakesThePressure(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.opts.MaxBytes, r.opts.Replicated = 128<<10, true
	r.stalled.Store(true)
	p := r.open()
	for range 1000 {
		eventually(t, "room", p.Admit)
		appendMany(t, p, 1)
	}
	r.stalled.Store(false)
	must(t, p.Close(r.ctx()))
	if b := r.books(p.stream.ID); b.ToSeq != 1000 {
		t.Fatalf("%+v", b)
	}
}

func TestADiskThatRefusesSegmentsIsAFullSpool(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.opts.MaxBytes = 1 << 20
	p := r.open()
	obstacle := filepath.Join(r.opts.Dir, p.stream.ID+".stream", "next.tmp")
	must(t, os.Mkdir(obstacle, 0o700))
	appendMany(t, p, 300)
	eventually(t, "a refusal", func() bool { return !p.Admit() })
	must(t, os.Remove(obstacle))
	eventually(t, "room", p.Admit)
	must(t, p.Close(r.ctx()))
	if b := r.books(p.stream.ID); b.ToSeq != 300 || b.Refused == 0 {
		t.Fatalf("%+v", b)
	}
}

func TestTimeHoldsWhenTheClockStepsBack(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var clock atomic.Int64
	r.opts.Now = func() time.Time { return time.UnixMicro(clock.Load()) }
	p := r.open()
	clock.Store(9000)
	must(t, p.Drain(r.ctx()))
	clock.Store(5000)
	record := request()
	must(t, p.Append(record, time.UnixMicro(4000)))
	must(t, p.Close(r.ctx()))
	if record.TimeUS != 9000 || record.DurationUS != 5000 || r.books(p.stream.ID).WatermarkUS != 9000 {
		t.Fatalf("%+v", record)
	}
}

func TestReportPartsFitKafka(t *testing.T) {
	counts := make([]schemas.Count, 401)
	for i := range counts {
		counts[i].Tenant = strings.Repeat("\x01", 500)
	}
	parts, err := encodeReport("s", 1, 0, 1, counts)
	must(t, err)
	left := len(counts)
	for i, part := range parts {
		var n schemas.Note
		must(t, n.Decode(part))
		if left -= len(n.Report.Counts); len(part) > maxMessageBytes || int(n.Report.Part) != i+1 || int(n.Report.Parts) != len(parts) {
			t.Errorf("part %d has %d bytes and says %d of %d", i+1, len(part), n.Report.Part, n.Report.Parts)
		}
	}
	if left != 0 {
		t.Errorf("%d counts are missing", left)
	}
}

func TestAResumedBackfillWritesTheSameSeals(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.opts.MaxBytes = 256 << 10
	const records = 3 * schemas.MaxSealQuarters
	var whole map[uint64]string
	for _, seal := range []uint64{0, 1, 3} {
		resume := schemas.Verified{Seal: seal, Seq: seal * schemas.MaxSealQuarters}
		r.mu.Lock()
		maps.DeleteFunc(r.seals["s"], func(number uint64, _ string) bool { return number > seal })
		r.mu.Unlock()
		b, err := OpenBackfill(r.opts, schemas.Stream{ID: "s", Kind: schemas.Import}, resume)
		must(t, err)
		ctx := r.ctx()
		for seq := resume.Seq + 1; seq <= records; seq++ {
			record := request()
			record.TimeUS = int64(records+1-seq) * schemas.QuarterUS
			must(t, b.Append(ctx, record))
		}
		must(t, b.Finish(ctx))
		r.mu.Lock()
		if seal == 0 {
			whole = maps.Clone(r.seals["s"])
		}
		same := maps.Equal(whole, r.seals["s"])
		r.mu.Unlock()
		if _, err := os.Stat(r.opts.Dir); err == nil || !same || len(whole) != 3 || !r.books("s").Final {
			t.Fatalf("resumed at %v: same %v, %d seals, directory %v", resume, same, len(whole), err)
		}
	}
}

func TestResendProbesRarelyThenCatchesUp(t *testing.T) {
	r, probes := resender{after: 5 * time.Second}, 0
	for second := range int64(600) {
		if r.observe(time.Unix(second, 0), 0, 100); r.sending {
			probes++
			r.sent(time.Unix(second, 0), 1)
		}
	}
	if r.observe(time.Unix(600, 0), 1, 100); probes != 17 || !r.sending || r.window != 8*minResendBytes {
		t.Fatalf("%d probes, then %+v", probes, r)
	}
}

// BenchmarkAppend measures the request path, with syncing but without delivery.
func BenchmarkAppend(b *testing.B) {
	r := newRig(b)
	r.opts.SealEvery = 0
	p, record, decided := r.open(), request(), time.Now()
	p.sender.stop()
	p.sender.limits.hard = 1 << 40
	var wg conc.WaitGroup
	ctx, stop := context.WithCancel(b.Context())
	wg.Go(func() { p.maintain(ctx) })
	b.ReportAllocs()
	for b.Loop() {
		if err := p.Append(record, decided); err != nil {
			b.Fatal(err)
		}
	}
	stop()
	wg.Wait()
	must(b, p.Close(ctx))
}

// BenchmarkBackfillAppend measures writing the spool, without delivery.
func BenchmarkBackfillAppend(b *testing.B) {
	opts := newRig(b).opts
	opts.MaxBytes = 1 << 40
	fill, err := OpenBackfill(opts, schemas.Stream{ID: "s", Kind: schemas.Import}, schemas.Verified{})
	must(b, err)
	defer fill.Abandon()
	fill.sender.stop()
	record := request()
	b.ReportAllocs()
	for b.Loop() {
		if err := fill.Append(b.Context(), record); err != nil {
			b.Fatal(err)
		}
	}
}
