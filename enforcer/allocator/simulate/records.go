package simulate

import (
	"maps"
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// A stream seals every sealUS, and is verified verifyUS later.
	sealUS   = 2 * secondUS
	verifyUS = secondUS
	// recoveryUS is how long a dead node's stream takes to be ended, or waived.
	recoveryUS = 5 * secondUS
)

// stream stands for one node's records, and for what the proof knows of them.
type stream struct {
	allocator.Stream
	records  []schemas.Record
	verified int // of the records
	inFlight map[*request]schemas.Record
	// watermarkUS is the earliest time of a later record, whatever the node's clock does.
	watermarkUS int64
}

// warehouse has the stream of every node that has run.
type warehouse struct {
	// keepsRecords is for a fleet whose ceilings may need a recount.
	keepsRecords bool
	streams      []*stream
	released     []string
}

// keepRecords has the nodes write records, and the owners recount from them.
func (f *Fleet) keepRecords() {
	f.keepsRecords = true
	var seal func()
	seal = func() {
		f.after(sealUS, seal)
		for _, n := range f.nodes {
			if f.nowUS < n.cutUntilUS {
				continue
			}
			n.watermarkUS = max(n.watermarkUS, f.timeOf(n))
			throughUS, records := n.watermarkUS, len(n.records)
			f.after(verifyUS, func() { n.ThroughUS, n.verified = throughUS, records })
		}
	}
	seal()
}

// beginRecord notes an allowed request, whose record is written by endRecord.
func (f *Fleet) beginRecord(n *node, r *request) {
	if f.keepsRecords && r.decision.Verdict == schemas.Allow {
		var record schemas.Record
		r.decision.Fill(&record, 0)
		n.inFlight[r] = record
	}
}

func (f *Fleet) endRecord(n *node, r *request) {
	if record, open := n.inFlight[r]; open {
		delete(n.inFlight, r)
		record.TimeUS = max(f.timeOf(n), n.watermarkUS)
		n.records = append(n.records, record)
	}
}

// endStream has recovery deliver all that a dead node had admitted.
func (f *Fleet) endStream(n *node) {
	for _, r := range slices.Collect(maps.Keys(n.inFlight)) { // only their sum matters, so any order will do
		f.endRecord(n, r)
	}
	f.after(recoveryUS, func() {
		n.Ended, n.verified = true, len(n.records)
		for i := range n.records {
			n.ThroughUS = max(n.ThroughUS, n.records[i].TimeUS)
		}
	})
}

// loseStream drops what a dead node had not had verified, and has the rest waived.
func (f *Fleet) loseStream(n *node) {
	clear(n.inFlight)
	f.after(recoveryUS, func() { n.Lost, n.Abandoned, n.records = true, true, n.records[:n.verified] })
}

// eachRecord visits those of some streams, or of all, in a time. Each stream's unverified ones have arrived or not, by chance.
func (f *Fleet) eachRecord(streams []string, fromUS, toUS int64, visit func(*schemas.Record)) {
	for _, s := range f.streams {
		if streams != nil && !slices.Contains(streams, s.ID) {
			continue
		}
		arrived := s.records
		if f.random.IntN(2) == 0 {
			arrived = s.records[:s.verified]
		}
		for i := range arrived {
			if r := &arrived[i]; r.TimeUS >= fromUS && r.TimeUS < toUS {
				visit(r)
			}
		}
	}
}

// review takes a global shard to the records and back, as a real allocator does with the warehouse.
func (o *owner) review(s *allocator.Shard) {
	streams := make([]allocator.Stream, len(o.streams))
	for i, stream := range o.streams {
		streams[i] = stream.Stream
	}
	for _, d := range s.Settlements(streams, o.released, o.nowUS) {
		var earlier []allocator.Charge
		if d.ShelvedUS != 0 {
			earlier = o.charges(d.Streams, d.ShelvedUS, d.SinceUS)
		}
		s.Settle(d, earlier, o.charges(d.Streams, d.SinceUS, d.ToUS), o.nowUS)
	}
	questions := s.Review(streams, o.nowUS)
	if len(questions) == 0 {
		return
	}
	totals := make([]int64, len(questions))
	for i, q := range questions {
		o.eachRecord(nil, q.FromUS, q.ToUS, func(r *schemas.Record) {
			if q.Selects(schemas.Selector{Tenant: r.Tenant, Application: r.Application, Credential: r.Credential, Plan: r.Plan, Service: r.Service, API: r.API}) {
				totals[i] += taken(r, q.Meter)
			}
		})
	}
	s.Answer(totals, o.nowUS)
}

// taken is what a record spends of a ceiling on a meter, or on units.
func taken(r *schemas.Record, meter string) int64 {
	switch {
	case r.Status >= http.StatusInternalServerError:
		return 0
	case meter == "":
		return int64(r.Units)
	case schemas.IsMoneyMeter(meter):
		return int64(price.Ticks(r.Meters[meter]))
	}
	return int64(r.Meters[meter].Ceil())
}

func (f *Fleet) charges(streams []string, fromUS, toUS int64) (charges []allocator.Charge) {
	places := map[allocator.Key]int{}
	f.eachRecord(streams, fromUS, toUS, func(r *schemas.Record) {
		for _, c := range enforcer.CeilingsOf(f.snapshot, r) {
			if _, seen := places[c.Key]; !seen {
				places[c.Key], charges = len(charges), append(charges, c)
			}
			charges[places[c.Key]].Amount += taken(r, c.Subject.Meter)
		}
	})
	return charges
}
