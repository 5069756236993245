package client_test

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/internal/client"
)

func TestAnotherServersAnswerIsNamedAsSuch(t *testing.T) {
	const hint = "is it the --admin address"
	for _, c := range []struct {
		status     int
		body, want string
	}{
		{401, `{"detail":"The API key is not valid.","request_id":"1"}`, hint},
		{200, `<html>`, hint},
		{404, `404 page not found`, hint},
		{401, `{"detail":"the bearer token is missing"}`, "the bearer token is missing"},
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.WriteHeader(c.status)
			_, _ = io.WriteString(w, c.body)
		}))
		t.Cleanup(server.Close)
		api, err := client.New(server.URL, "token")
		if err == nil {
			_, err = client.Get[struct{}](t.Context(), api, "/usage", nil)
		}
		if err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%d %s gave %v, want %q", c.status, c.body, err, c.want)
		}
	}
}
