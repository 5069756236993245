package portal

import (
	"context"
	"errors"
	"html/template"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/consumers/topology"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// A running stream is shown as late when its verified seals are lateAfter behind. It seals every 2 s.
	lateAfter  = 30 * time.Second
	shownEnded = 10
	// detailsWait is short, so that the verdict is shown while a store is down.
	detailsWait = 5 * time.Second
)

type streamRow struct {
	proof.StreamState
	Late bool
}

type fleetData struct {
	*page
	Health api.FleetHealth
	// Detailed is false if the control store did not answer, so that there is only the verdict.
	Detailed bool
	api.NodeList
	api.RightList
	Live     int
	Fullest  nodes.Node
	Proxied  []nodes.Node // those that answer another proxy
	Streams  []streamRow
	HasOlder bool  // some ended streams are left out
	OldestUS int64 // the earliest watermark of a running stream, or 0
	// Warehouse has ClickHouse's shards. NodeList's are the allocators'.
	Warehouse topology.Status
}

func fleetPage(p *page) (err error) {
	data := fleetData{page: p}
	var reading sync.WaitGroup
	reading.Go(func() { data.Detailed = data.readDetails() == nil }) // the verdict names the store that fails
	data.Health, err = get[api.FleetHealth](p, "/fleet", nil)
	if reading.Wait(); err != nil {
		return err
	}
	return render(p, "fleet", "Fleet", data)
}

// evenInOutage gives the verdict when the control store is down, though no session can then be checked.
// It says no more than the API then says to any token.
func evenInOutage(answer handler) handler {
	return func(p *page) error {
		err := answer(p)
		if !errors.Is(err, errSessionUnknown) {
			return err
		}
		p.Title = "Fleet"
		return renderStatus(p, http.StatusServiceUnavailable, "fleet", fleetData{page: p, Health: api.ControlStoreDown("The control store does not answer.")})
	}
}

func (d *fleetData) readDetails() (err error) {
	ctx, cancel := context.WithTimeout(d.ctx, detailsWait)
	defer cancel()
	if d.RightList, err = client.Get[api.RightList](ctx, d.site.client, "/rights", nil); err != nil {
		return err
	}
	streams, err := client.Get[api.StreamList](ctx, d.site.client, "/streams", params{"limit": strconv.Itoa(shownEnded)})
	if err != nil {
		return err
	}
	d.addStreams(streams)
	if d.NodeList, err = client.Get[api.NodeList](ctx, d.site.client, "/nodes", nil); err != nil {
		return err
	}
	filled := func(n nodes.Node) float64 { return float64(n.SpoolUsedBytes) / float64(max(n.SpoolMaxBytes, 1)) }
	for _, n := range d.Nodes {
		if n.State == nodes.Live {
			d.Live++
		}
		if n.ForwardAuth {
			d.Proxied = append(d.Proxied, n)
		}
		if filled(n) >= filled(d.Fullest) {
			d.Fullest = n
		}
	}
	d.Warehouse, _ = client.Get[topology.Status](ctx, d.site.client, "/shards", nil) // the nodes are shown without it
	return nil
}

// WithCode sets in code type what a text has between backticks.
func (fleetData) WithCode(text string) template.HTML {
	return template.HTML(backticked.ReplaceAllString(template.HTMLEscapeString(text), "<code>$1</code>")) //nolint:gosec // the text is escaped first
}

var backticked = regexp.MustCompile("`([^`]+)`")

func releaseRight(p *page) error {
	listed, err := get[api.RightList](p, "/rights", nil)
	if err != nil {
		return err
	}
	// For a right that is not listed, the API says why it cannot be released.
	if i := slices.IndexFunc(listed.Rights, func(r api.SilentRight) bool { return r.Stream == p.form("stream") }); i >= 0 && listed.Rights[i].Ended {
		right := listed.Rights[i]
		if err := p.confirmed(preview{
			Title: "Release this node's right?", Button: "Release the right", Danger: true,
			Facts:    facts{{"Node", right.Node}, {"Stream", right.Stream}, {"Share of every ceiling", percent(right.Share)}, {"Reason", p.field("reason")}},
			Warnings: []string{"Release it only if nothing will start in this node's directory again."},
		}); err != nil {
			return err
		}
	}
	body := client.JSON(api.WaiverRequest{Reason: p.field("reason")})
	if _, err := post[api.SilentRight](p, client.Request{Path: "/rights/" + url.PathEscape(p.form("stream")) + "/release", Body: body}); err != nil {
		return err
	}
	return p.redirect(p.To("fleet", "done", "release"))
}

// addStreams puts first the streams that are still open, and then the latest of the rest.
func (d *fleetData) addStreams(list api.StreamList) {
	var ended []streamRow
	for _, s := range slices.Backward(list.Streams) {
		if s.Ended || s.Waived {
			ended = append(ended, streamRow{s, false})
			continue
		}
		s.WatermarkUS = max(s.WatermarkUS, s.FromUS)
		live := s.Kind == schemas.Live
		d.Streams = append(d.Streams, streamRow{s, live && d.now.Sub(time.UnixMicro(s.WatermarkUS)) > lateAfter})
		if live && (d.OldestUS == 0 || s.WatermarkUS < d.OldestUS) {
			d.OldestUS = s.WatermarkUS
		}
	}
	d.Streams, d.HasOlder = append(d.Streams, ended[:min(len(ended), shownEnded)]...), len(ended) > shownEnded || list.Next != ""
}
