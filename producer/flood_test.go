package producer

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/schemas"
)

func refusal(tenant string) *schemas.Record {
	return &schemas.Record{Tenant: tenant, API: "GET /v1/users", Tier: schemas.Free, Verdict: schemas.Deny, Scope: schemas.ScopeTenant, Policy: "tenant", Status: 429}
}

func kill(t *testing.T, p *Producer) {
	p.sender.stop()
	p.log.Release()
	must(t, p.sender.lock.Close())
}

func TestCountsOfRefusalsAreBoundedAndKeepTheirTotal(t *testing.T) {
	counts := refusalCounts{maxBytes: maxCountBytes}
	const quarters, tenants = 100, 3000
	for quarter := range int64(quarters) {
		for tenant := range tenants {
			r := refusal(fmt.Sprint("tenant-", tenant))
			r.TimeUS = (quarter + 1) * schemas.QuarterUS
			counts.add(r)
		}
	}
	totals := map[string]uint64{}
	var all uint64
	for _, c := range counts.counts {
		totals[c.Tenant], all = totals[c.Tenant]+c.Requests, all+c.Requests
	}
	text, _ := json.Marshal(counts.counts)
	if all != quarters*tenants || totals["tenant-0"] != quarters || totals["tenant-500"] != quarters || len(text) > maxCountBytes {
		t.Errorf("%d refusals in %d bytes; two tenants have %d and %d", all, len(text), totals["tenant-0"], totals["tenant-500"])
	}
}

func TestAFloodIsCountedOnceThroughAnOutageAndAKill(t *testing.T) {
	t.Parallel()
	for _, killed := range []bool{false, true} {
		r := newRig(t)
		r.opts.MaxBytes, r.opts.SealEvery = 256<<10, time.Hour
		r.stalled.Store(true)
		p := r.open()
		const seals, tenants = 50, 400
		for range seals {
			for tenant := range tenants {
				must(t, p.Append(refusal(fmt.Sprint("tenant-", tenant)), time.Now()))
			}
			p.sealOnTime()
			p.saveCounts()
		}
		if s := p.Status(); s.UsedBytes > s.FullBytes/2 {
			t.Errorf("%+v", s)
		}
		r.stalled.Store(false)
		if !killed { // the saved counts are then stale
			must(t, p.Drain(r.ctx()))
		}
		kill(t, p)
		next := r.open()
		must(t, next.Drain(r.ctx()))
		must(t, next.Close(r.ctx()))
		total := r.books(p.stream.ID).ToSeq
		for _, seal := range r.proven(p.stream.ID) {
			for _, c := range seal.Refusals {
				total += c.Requests
			}
		}
		if total != seals*tenants || r.books(p.stream.ID).Unrecorded > 0 {
			t.Errorf("killed in the outage: %v; the books have %d refusals of %d", killed, total, seals*tenants)
		}
	}
}

func TestOnlyAKillThatLostNoAnsweredRequestEndsIntact(t *testing.T) {
	t.Parallel()
	for name, harm := range map[string]func(p *Producer, dir string){
		"none":       func(*Producer, string) {},
		"unrecorded": func(p *Producer, _ string) { p.AdmitUnrecorded() },
		"power cut": func(_ *Producer, dir string) {
			must(t, os.WriteFile(filepath.Join(dir, "boot"), []byte("another"), 0o600))
		},
		"damage": func(_ *Producer, dir string) {
			path := filepath.Join(dir, "0000000001.seg")
			data, err := os.ReadFile(path)
			must(t, err)
			data[2000] ^= 1
			must(t, os.WriteFile(path, data, 0o600))
		},
	} {
		r := newRig(t)
		r.opts.MaxBytes, r.opts.SealEvery, r.opts.WhenFull = 1<<20, time.Hour, Serve
		p := r.open()
		p.sender.stop()
		appendMany(t, p, 20)
		harm(p, filepath.Join(r.opts.Dir, p.stream.ID+".stream"))
		kill(t, p)
		must(t, r.open().Close(r.ctx()))
		if b := r.books(p.stream.ID); !b.Unclean || b.Intact != (name == "none" && p.sender.spool.Boot != "") {
			t.Errorf("%s: %+v", name, b)
		}
	}
}

func TestRecordsCarryTheRightTimeAgainAfterTheClockJumpedAcrossASeal(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	present := time.Date(2026, 3, 10, 12, 0, 0, 0, time.UTC)
	now := present
	r.opts.SealEvery, r.opts.Now = time.Hour, func() time.Time { return now }
	p := r.open()
	future := present.AddDate(0, 1, 0)
	now = future
	must(t, p.Drain(r.ctx()))
	now = present
	record := request()
	must(t, p.Append(record, future))
	must(t, p.Close(r.ctx()))
	if b := r.books(p.stream.ID); record.TimeUS != present.UnixMicro() || b.WatermarkUS != record.TimeUS || b.RewoundFromUS != future.UnixMicro() {
		t.Errorf("%+v, sealed by %+v", record, b)
	}
}
