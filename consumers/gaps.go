package consumers

import (
	"cmp"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// Cause says what kind of gap the proof found.
type Cause string

// The causes.
const (
	Missing      Cause = "missing"      // sealed records are not in the warehouse
	Altered      Cause = "altered"      // records are not what was sealed
	Unsealed     Cause = "unsealed"     // the warehouse has records that no seal accounts for
	Conflict     Cause = "conflict"     // one identity arrived with two contents
	Unregistered Cause = "unregistered" // records of a stream that never registered
	MissingSeal  Cause = "missing_seal" // a later seal has arrived, and an earlier one has not
	Silent       Cause = "silent"       // a stream has not sealed past the range
	Forked       Cause = "forked"       // it has not, and two different seals arrived under one number
	Damaged      Cause = "damaged"      // recovery could not read records in the spool
	Unrecorded   Cause = "unrecorded"   // requests were served while the spool was full
	BadRollup    Cause = "rollup"       // a rollup is not the sum of its records
	Arriving     Cause = "arriving"     // records arrived while the proof ran
)

// Gap is one reason why a range is not complete. ToSeq is 0 where the end is unknown.
type Gap struct {
	Stream  string `json:"stream"`
	Node    string `json:"node"`
	FromSeq uint64 `json:"from_seq"`
	ToSeq   uint64 `json:"to_seq"`
	Cause   Cause  `json:"cause"`
	Detail  string `json:"detail"`

	seal uint64 // the seal that declared it, for gaps that have no seq
}

func seqGap(stream string, seqs schemas.SeqRange, cause Cause, detail string) Gap {
	return Gap{Stream: stream, FromSeq: seqs.FromSeq, ToSeq: seqs.ToSeq, Cause: cause, Detail: detail}
}

func unregistered(stream string, seqs schemas.SeqRange) Gap {
	return seqGap(stream, seqs, Unregistered, "no stream of this id has registered")
}

// joinGaps sorts gaps, and makes one of those that were found in several
// quarter hours but say the same of adjoining seqs.
func joinGaps(gaps []Gap) (joined []Gap) {
	slices.SortFunc(gaps, func(a, b Gap) int {
		return cmp.Or(cmp.Compare(a.Stream, b.Stream), cmp.Compare(a.Cause, b.Cause), cmp.Compare(a.FromSeq, b.FromSeq), cmp.Compare(a.Detail, b.Detail))
	})
	for _, g := range gaps {
		if n := len(joined) - 1; n >= 0 {
			if last := &joined[n]; last.Stream == g.Stream && last.Detail == g.Detail && last.seal == g.seal && g.FromSeq <= last.ToSeq+1 {
				last.ToSeq = max(last.ToSeq, g.ToSeq)
				continue
			}
		}
		joined = append(joined, g)
	}
	return joined
}
