package books

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// History finds single records. Frozen days have none.
type History struct{ db database }

// HistoryQuery asks for single records.
type HistoryQuery struct {
	Filter
	Stream, RequestID string
	// EventID finds an event with its copies. Copies keeps only the copies of that kind.
	EventID string
	Copies  schemas.Copy
	// Unread keeps only the billable records with a meter that could not be read.
	Unread bool
	Limit  int
	// After is the Next of the page before.
	After string

	narrow func(*query) string // further conditions, or nil
}

// ids gives the conditions that few records meet.
func (h *HistoryQuery) ids(q *query) string {
	sql := q.equal("request_id", h.RequestID, "event_id", h.EventID, "copy", string(h.Copies))
	if h.Unread {
		sql += ` AND billable AND notEmpty(unread_meters)`
	}
	return sql
}

// HistoryPage is records, newest first.
type HistoryPage struct {
	Records []schemas.Record `json:"records"`
	// Charged is only in the answer to a request's id.
	Charged *Charged `json:"charged,omitempty" doc:"Where one request was asked for: what its gateway charged for it."`
	// Next asks for the following page. It is empty on the last.
	Next string `json:"next"`
}

// Charged is what a gateway charged a request at the dearest rates. The books price it exactly, which may come to less.
type Charged struct {
	SpendLimits price.Decimal `json:"spend_limits,omitempty" doc:"To its spend limits, in the currency of its tenant's price."`
	Balance     price.Decimal `json:"balance,omitempty" doc:"To its tenant's prepaid balance."`
	Currency    string        `json:"currency,omitempty" doc:"That of the balance."`
}

// chargedBy returns nil if the gate meters have no money.
func chargedBy(gate map[string]schemas.Quantity) *Charged {
	var c Charged
	for name, n := range gate {
		if currency, ok := strings.CutPrefix(name, schemas.BalanceMeter("")); ok {
			c.Balance, c.Currency = price.Decimal(price.FormatExact(n, currency)), currency
		}
	}
	if n, ok := gate[schemas.MeterSpend]; ok {
		c.SpendLimits = price.Decimal(price.FormatExact(n, c.Currency))
	}
	if c == (Charged{}) {
		return nil
	}
	return &c
}

// Page returns up to h.Limit records, without their gate meters.
func (s *History) Page(ctx context.Context, h HistoryQuery) (HistoryPage, error) {
	page := HistoryPage{Records: []schemas.Record{}}
	if h.Limit < 1 {
		return page, fmt.Errorf("%w: the limit must be at least 1", ErrBadQuery)
	}
	last := schemas.Record{TimeUS: schemas.MaxTimeUS}
	if h.After != "" {
		if _, err := fmt.Sscanf(h.After, "%d.%d.%s", &last.TimeUS, &last.Seq, &last.Stream); err != nil {
			return page, fmt.Errorf("%w: %.60q is not the `next` of an earlier page", ErrBadQuery, h.After)
		}
		h.ToUS = min(h.ToUS, last.TimeUS+1)
	}
	newest, err := s.newestQuarters(ctx, Range{h.Quarters().FromUS, h.ToUS})
	if err != nil {
		return page, err
	}
	// The newest quarter hours usually fill the page, so the search widens from there.
	// expected guesses how many records a quarter hour will give, until a survey has counted them.
	expected, surveyed := func(int64) int { return (h.Limit + 2) / 2 }, h.Tenant+h.RequestID+h.EventID+string(h.Copies) == "" && !h.Unread
	for reach := 1; len(newest) > 0 && len(page.Records) <= h.Limit; reach = min(8*reach, maxReach) {
		if reach > 1 && !surveyed {
			counts, err := s.survey(ctx, h, Range{newest[len(newest)-1], newest[0] + schemas.QuarterUS})
			if err != nil {
				return page, err
			}
			newest = slices.DeleteFunc(newest, func(startUS int64) bool { return counts[startUS] == 0 })
			expected, surveyed, reach = func(startUS int64) int { return counts[startUS] }, true, 1
		}
		n := 0
		for wanted := reach * (h.Limit + 1); n < len(newest) && wanted > 0; n++ {
			wanted -= expected(newest[n])
		}
		if n == 0 {
			break
		}
		if page.Records, err = s.fill(ctx, page.Records, h, newest[:n], &last); err != nil {
			return page, err
		}
		newest = newest[n:]
	}
	if len(page.Records) > h.Limit {
		page.Records = page.Records[:h.Limit]
		r := &page.Records[h.Limit-1]
		page.Next = fmt.Sprintf("%d.%d.%s", r.TimeUS, r.Seq, r.Stream)
	}
	for i := range page.Records {
		var gate map[string]schemas.Quantity
		if page.Records[i].Meters, gate = splitGate(page.Records[i].Meters); h.RequestID != "" && page.Charged == nil {
			page.Charged = chargedBy(gate)
		}
	}
	return page, nil
}

// newestQuarters lists the quarter hours that start within r and still have raw records, the latest first.
func (s *History) newestQuarters(ctx context.Context, r Range) ([]int64, error) {
	quarters, err := s.db.catalog.Quarters(ctx, r)
	if err != nil {
		return nil, err
	}
	frozen, err := s.db.catalog.FrozenDays(ctx, r)
	_, quarters = splitFrozen(quarters, frozen)
	startsUS := starts(quarters)
	slices.Reverse(startsUS)
	return startsUS, err
}

// maxReach is where a search stops widening, which is past any range's quarter hours.
const maxReach = 1 << 22

// survey counts, by quarter hour, at least the records that h would find. It is far cheaper
// than reading them: a tenant's rollups lie together, and an id is one column.
func (s *History) survey(ctx context.Context, h HistoryQuery, whole Range) (counts map[int64]int, err error) {
	q := s.db.newQuery()
	var source string
	h.Range, h.Dimensions = whole, nil // rollups may have folded those
	if ids := h.ids(q); ids != "" {
		source = onShards(`SELECT quarter, 1 AS requests FROM records PREWHERE true` + ids + ` WHERE ` + q.during(whole) + q.equal("tenant", h.Tenant))
	} else if source, err = q.recorded(ctx, h.Filter); err != nil {
		return nil, err
	}
	counts = map[int64]int{}
	return counts, q.each(ctx, `SELECT `+quarterUS+`, toInt64(sum(requests)) FROM `+source+` GROUP BY quarter`, func(row driver.Rows) error {
		var startUS, n int64
		err := row.Scan(&startUS, &n)
		counts[startUS] = int(n)
		return err
	})
}

// fill appends records until there is one more than the limit, which shows whether a next page exists.
func (s *History) fill(ctx context.Context, records []schemas.Record, h HistoryQuery, quartersUS []int64, last *schemas.Record) ([]schemas.Record, error) {
	q := s.db.newQuery()
	conditions := q.matching(h.Filter)
	if h.narrow != nil {
		conditions += h.narrow(q)
	}
	err := q.each(ctx, `
		SELECT `+recordColumns+` FROM distinct_records
		WHERE `+q.inQuarters(quartersUS)+` AND `+q.endedIn(h.Range)+`
			AND (time_us, seq, toString(stream)) < (`+q.int(last.TimeUS)+`, `+q.uint(last.Seq)+`, `+q.text(last.Stream)+`)`+
		conditions+q.equal("stream", h.Stream)+h.ids(q)+`
		ORDER BY time_us DESC, seq DESC, stream DESC LIMIT `+q.int(int64(h.Limit+1-len(records))), func(row driver.Rows) error {
		r, err := scanRecord(row)
		records = append(records, r)
		return err
	})
	return records, err
}
