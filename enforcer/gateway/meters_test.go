package gateway_test

import (
	"bytes"
	"context"
	"log/slog"
	"maps"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/schemas"
)

var metered = keyed("tenant: {meter: tokens, ceiling: 100, per: day}") +
	"services: {s: {routes: [{api: /, meters: {tokens: {header: x-usage}, images: {}}}]}}"

func TestAMeterComesFromAHeaderOrATrailer(t *testing.T) {
	for name, handler := range map[string]http.HandlerFunc{
		"header": func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("X-Usage", "60")
			hello(w, req)
		},
		"announced trailer": func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("Trailer", "X-Usage")
			hello(w, req)
			w.Header().Set("X-Usage", "60")
		},
		"a trailer that corrects a header": func(w http.ResponseWriter, req *http.Request) {
			w.Header().Set("X-Usage", "1")
			hello(w, req)
			w.(http.Flusher).Flush()
			w.Header().Set(http.TrailerPrefix+"x-usage", "60")
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, serve := range []func(*rig, http.HandlerFunc) *rig{(*rig).wrap, (*rig).proxy} {
				r := serve(newRig(t, metered), handler)
				r.want(r.get("/"), 200)
				r.wantProblem(r.get("/"), 429, "X-RateLimit-Remaining: 40")
				if records := r.all(); records[0].Meters["tokens"] != schemas.Whole(60) || records[1].Meters != nil {
					t.Errorf("recorded %+v", records)
				}
			}
		})
	}
}

func TestAHandlerSetsMeters(t *testing.T) {
	kept := make(chan context.Context, 1)
	r := newRig(t, metered).wrap(func(w http.ResponseWriter, req *http.Request) {
		ctx := req.Context()
		kept <- ctx
		w.Header().Set("X-Usage", "1")
		if gateway.SetMeter(ctx, "tokens", 7) != nil || gateway.SetMeter(ctx, "images", 2) != nil {
			t.Error("a listed meter was refused")
		}
		if gateway.SetMeter(ctx, "other", 1) == nil || gateway.SetMeter(ctx, "tokens", 1<<63) == nil {
			t.Error("an unlisted or absurd meter was taken")
		}
	})
	r.get("/")
	if gateway.SetMeter(<-kept, "tokens", 9) == nil || gateway.SetMeter(t.Context(), "tokens", 9) == nil {
		t.Error("a meter was taken outside a request")
	}
	if got := r.onlyRecord(200).Meters; !maps.Equal(got, map[string]schemas.Quantity{"tokens": {Whole: 7}, "images": {Whole: 2}}) {
		t.Errorf("recorded %v", got)
	}
}

func TestAGarbageMeterIsUnreadAndIsLoggedOnce(t *testing.T) {
	var log bytes.Buffer
	b := new(book)
	g := gateway.New(newEnforcer(metered), b, gateway.Options{Log: slog.New(slog.NewTextHandler(&log, nil))})
	for i, value := range []string{"", "-1", "NaN", "1e15", "many", "1, 2", "21000000000000000000", "1000000000000000"} {
		req, w := httptest.NewRequest("GET", "/", nil), httptest.NewRecorder()
		req.Header.Set("X-Api-Key", "secret")
		g.Wrap(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.Header().Set("X-Usage", value) })).ServeHTTP(w, req)
		if record := b.all()[i]; record.Status != 200 || len(record.Meters) > 0 || !slices.Contains(record.UnreadMeters, "tokens") {
			t.Errorf("%q gave %+v", value, record)
		}
	}
	if n := strings.Count(log.String(), "could not be read"); n != 1 {
		t.Errorf("logged %d times", n)
	}
}
