package billing

import (
	"fmt"
	"testing"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/schemas"
)

func TestEveryLineIsTheSumOfItsRecords(t *testing.T) {
	r := onSQLite(t)
	r.apply(`
services: {s: {routes: [{api: GET /v1/users}, {api: POST /v1/chat, meters: {tokens: {header: X-Tokens}}}]}}
plans:
  p:
    price:
      currency: USD
      charges:
        - {name: Units, unit: "1", included: 3}
        - {name: Chats, meter: requests, api: POST /v1/chat, unit: "1"}
        - {name: Tokens, meter: tokens, unit: "1"}
        - {name: Egress, meter: bytes, unit: "1"}
tenants: {a: {plan: p, timezone: Asia/Tokyo}, b: {plan: p}}`)
	chat := func(r *schemas.Record) {
		r.API, r.Credential, r.Meters = "POST /v1/chat", "bot", map[string]schemas.Quantity{"tokens": {Whole: 70}}
	}
	r.record(call("a", "2015-05-10T14:00:00Z", 1), call("a", "2015-05-10T16:00:00Z", 2, chat), call("a", "2015-05-12", 4, chat), call("a", "2015-05-12", 8, chat, failed),
		call("a", "2015-05-12", 16, refused), call("a", "2015-05-31T15:00:00Z", 32), call("b", "2015-05-12", 64, chat))
	invoices := r.close("2015-05").Invoices
	r.want(invoices, "a 446.00 USD", "b 232.00 USD")
	r.record(call("a", "2015-05-12", 128, chat))
	for _, line := range invoices[0].Lines {
		e := r.explain(line.ID)
		var sums [4]int64
		for i, shares := range [][]books.Share{e.Days, e.Routes, e.Credentials} {
			sums[i], _ = books.SumOf(shares).Int64()
		}
		for q := (ExplainQuery{ID: line.ID, Limit: 1}); q.After != "" || sums[3] == 0; {
			page, err := r.Explain(r.ctx, q)
			check(t, err)
			n, _ := page.Quantities[0].Int64()
			sums[3] += n
			q.After = page.Next
		}
		if n := int64(line.Quantity.Whole); sums != [4]int64{n, n, n, n} {
			t.Errorf("%s has %d, and its days, routes, credentials and records have %d", line.Name, n, sums)
		}
	}
	if e := r.explain("INV-000001.1"); fmt.Sprint(e.Breakdown) != "{[{2015-05-10 1 1} {2015-05-11 1 2} {2015-05-12 1 4}] [{GET /v1/users 1 1} {POST /v1/chat 2 6}] [{web/bot 2 6} {web/key 1 1}]}" {
		t.Errorf("the breakdown is %v", e.Breakdown)
	}
}
