package export_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/billing/export"
	"github.com/tollbook/tollbook/schemas"
)

func TestAFileOfRecordsAddsUpOrSaysThatItIsNotWhole(t *testing.T) {
	write := func(failure error) (string, error) {
		e := billing.Explanation{Invoice: "INV-000001", Timezone: "Asia/Tokyo", Meter: "tokens", Quantity: "10", Retired: []string{"1970-01-01"}}
		e.Records, e.Quantities, e.Next = []schemas.Record{{TimeUS: 20 * 3600e6, Credential: "=1+1"}}, []json.Number{"-1.5"}, "more"
		var file strings.Builder
		err := export.WriteRecords(&file, &e, func() error {
			e.Quantities[0], e.Next = "4", ""
			return failure
		})
		return file.String(), err
	}
	whole, err := write(nil)
	rows := strings.Split(whole, "\n")
	if err != nil || len(rows) != 5 || !strings.Contains(rows[1], ",'=1+1,,0,-1.5,") || !strings.HasSuffix(rows[1], ",1970-01-02") || !strings.HasPrefix(rows[3], ",,,,,7.5,") {
		t.Errorf("%v:\n%s", err, whole)
	}
	failure := errors.New("the warehouse has gone")
	if cut, err := write(failure); !errors.Is(err, failure) || !strings.HasPrefix(strings.Split(cut, "\n")[2], export.Incomplete) {
		t.Errorf("%v:\n%s", err, cut)
	}
}
