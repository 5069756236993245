package export

import (
	"encoding/csv"
	"encoding/json"
	"io"
	"math/big"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/human"
	"github.com/tollbook/tollbook/internal/spreadsheet"
	"github.com/tollbook/tollbook/schemas"
)

var recordColumns = []string{
	"time", "application", "credential", "api", "status", "quantity", "request_id", "stream", "seq", "event", "event_id", "dimensions", "meter", "reported", "note", "day",
}

// Incomplete starts the last row of a file of records that could not be read to its end.
const Incomplete = "INCOMPLETE"

// WriteRecords writes the records behind a line as CSV, in which the column quantity adds up to e.Quantity.
// e has the first page, and next replaces its records with the following ones, so only one page is in memory.
func WriteRecords(w io.Writer, e *billing.Explanation, next func() error) error {
	zone, err := time.LoadLocation(e.Timezone)
	if err != nil {
		return err
	}
	out := csv.NewWriter(w)
	_ = out.Write(recordColumns) // the error is sticky, and each page ends with a check of it
	var listed big.Rat
	for {
		for i := range e.Records {
			_ = out.Write(recordRow(e, &e.Records[i], e.Quantities[i], zone))
			listed.Add(&listed, ratOf(e.Quantities[i]))
		}
		if out.Flush(); out.Error() != nil {
			return out.Error()
		}
		if e.Next == "" {
			break
		}
		if err := next(); err != nil {
			_ = out.WriteAll([][]string{noteRow(Incomplete, "", "", "The download failed here, and the rest is missing. Download it again.")})
			return err
		}
	}
	if rest := new(big.Rat).Sub(ratOf(e.Quantity), &listed); rest.Sign() != 0 {
		if note := restNote(e); note != "" {
			digits, _ := rest.FloatPrec()
			_ = out.Write(noteRow("", rest.FloatString(digits), e.Meter, note))
		}
	}
	out.Flush()
	return out.Error()
}

// restNote says why a line's quantity is not that of its records. It is empty where the records are the better figure.
func restNote(e *billing.Explanation) string {
	switch {
	case len(e.Retired) > 0:
		return "Records that are no longer kept, of " + strings.Join(e.Retired, ", ") + " (UTC)"
	case e.Aggregate != "" && e.Only == (billing.Only{}):
		return "Counted on another line of the period, or on an earlier invoice"
	case e.Aggregate != "", e.Invoice == "": // an estimate's records go on arriving
		return ""
	}
	return "Records that were invoiced, and cannot be found now"
}

func ratOf(n json.Number) *big.Rat {
	r, _ := new(big.Rat).SetString(string(n)) // it is a decimal
	return r
}

func noteRow(first, quantity, meter, note string) []string {
	row := make([]string, len(recordColumns))
	row[0], row[5], row[12], row[14] = first, quantity, spreadsheet.Text(meter), note
	return row
}

func recordRow(e *billing.Explanation, r *schemas.Record, quantity json.Number, zone *time.Location) []string {
	text, reported, note := spreadsheet.Text, "", ""
	if e.Aggregate != "" {
		if n, metered := r.Meters[e.Meter]; metered {
			reported = n.String()
		} else {
			reported = text(r.Dimensions[e.Meter])
		}
	}
	if strings.HasPrefix(string(quantity), "-") {
		note = "Billed before, and no longer"
	}
	return []string{
		time.UnixMicro(r.TimeUS).UTC().Format("2006-01-02T15:04:05.000000Z"), text(r.Application), text(r.Credential), text(r.API),
		strconv.FormatUint(r.Status, 10), string(quantity), text(r.RequestID), text(r.Stream), strconv.FormatUint(r.Seq, 10),
		text(r.EventType), text(r.EventID), text(human.Pairs(r.Dimensions)), text(e.Meter), reported, note,
		time.UnixMicro(r.TimeUS).In(zone).Format(time.DateOnly),
	}
}
