package cli

import (
	"bytes"
	"context"
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/human"
)

// comparePrices is `bill preview --config`.
func comparePrices(ctx context.Context, c *client.Client, out *printer, period, path string, q query) error {
	file, err := readConfigPart(out, path)
	if err != nil {
		return err
	}
	comparison, err := client.Call[billing.Comparison](ctx, c, client.Request{
		Method: http.MethodPost, Path: client.Path("/periods/%s/preview", period), Query: q.values("name", configName(path)),
		Body: bytes.NewReader(file), Header: map[string]string{"Content-Type": "application/yaml"},
	})
	if err != nil {
		return err
	}
	return show(out, comparison, comparisonView(comparison))
}

// comparisonView has every tenant in its CSV, and shows people only those whose amount would change.
func comparisonView(c billing.Comparison) view {
	columns := []string{"tenant", "current", "proposed", "difference", "percent", "currency"}
	all, changed := newTable(columns...), newTable(columns...)
	add := func(t *table, who string, row billing.Compared) {
		t.add(text(who), decimal(row.Current), decimal(row.Proposed), decimal(row.Difference), decimal(row.Percent), text(row.Currency))
	}
	for _, row := range c.Tenants {
		if add(all, row.Tenant, row.Compared); row.DifferenceMinor != 0 {
			add(changed, row.Tenant, row.Compared)
		}
	}
	for _, total := range c.Totals {
		add(changed, "(all tenants)", total.Compared)
	}
	return view{rows: all, after: slices.Concat(labelled("note", c.Notices), unchargedNotices(c.Uncharged)), text: func(p page) {
		p.line("%s at its own prices and at the file's, before corrections, commitments and balances. Nothing was stored.\n", c.Period)
		p.listing(changed, "Nobody owes anything at either.")
		for _, total := range c.Totals {
			p.line("In %s, %s would pay more, %s less and %s the same.", total.Currency, human.Count(total.More, "tenant"), human.Number(total.Less), human.Number(total.Same))
		}
	}}
}
