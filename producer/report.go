package producer

import (
	"fmt"
	"math"

	"github.com/tollbook/tollbook/schemas"
)

// maxReportBytes leaves room, in Kafka's default batch of 1,000,012 bytes, for
// the key and the framing.
const maxReportBytes = 900_000

// encodeReport returns the messages of one counter report. A report with no
// counts still has one, because it says that nothing was admitted.
func encodeReport(stream string, number uint64, fromUS, toUS int64, counts []schemas.Count) ([][]byte, error) {
	encode := func(part, parts uint32, counts []schemas.Count) []byte {
		report := schemas.CounterReport{FromUS: fromUS, ToUS: toUS, Number: number, Part: part, Parts: parts, Counts: counts}
		return (&schemas.Note{V: schemas.Version, Stream: stream, Report: &report}).AppendJSON(nil)
	}
	var parts [][]schemas.Count
	for len(counts) > 0 || len(parts) == 0 {
		// Escaping can make a name six times longer, so the size is measured.
		n := min(len(counts), schemas.MaxReportCounts)
		for len(encode(math.MaxUint32, math.MaxUint32, counts[:n])) > maxReportBytes {
			if n == 1 {
				return nil, fmt.Errorf("the count of limit %.80q does not fit a Kafka message; shorten its names", counts[0].Policy)
			}
			n /= 2
		}
		parts, counts = append(parts, counts[:n]), counts[n:]
	}
	messages := make([][]byte, len(parts))
	for i, part := range parts {
		messages[i] = encode(uint32(i+1), uint32(len(parts)), part)
		if err := new(schemas.Note).Decode(messages[i]); err != nil {
			return nil, fmt.Errorf("a consumer would refuse this counter report: %w", err)
		}
	}
	return messages, nil
}
