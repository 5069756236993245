package api_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/internal/testengines"
)

func TestOnlyAnAdminSaysWhereASecretGoes(t *testing.T) {
	const (
		put    = "PUT /v1/services/llm"
		secret = `"upstream_headers":{"Authorization":{"env":"PROVIDER_AUTH"}}`
	)
	service := func(keys string) string { return `{"hosts":"llm.example",` + keys + `}` }
	users := twoProcesses(t, testengines.SQLite(t))
	admin, owner := users[0], users[1]
	admin.want(201, put, service(`"upstream":"http://127.0.0.1:1"`), create)
	owner.token = admin.granting(`{"name":"ci","role":"owner","services":["llm"]}`).token
	if body := owner.want(200, "GET /v1/services/llm", "").body; !strings.Contains(body, `"upstream":"http://127.0.0.1:1"`) {
		t.Errorf("one upstream is not a text in %s", body)
	}

	const both = `"upstream":["http://127.0.0.1:1","http://127.0.0.1:2"],`
	owner.want(200, put, service(both+`"timeout":"1m"`), ifMatch(1))
	owner.want(403, put, service(both+secret), ifMatch(2))
	if body := admin.want(422, put, service(both+`"upstream_headers":{"Authorization":"Bearer sk-live"}`), ifMatch(2)).body; strings.Contains(body, "sk-live") {
		t.Errorf("the refusal repeats the secret: %s", body)
	}
	if body := admin.want(422, put, service(both+`"upstream_headers":{"Authorization":{"env":"sk-live"}}`), ifMatch(2)).body; strings.Contains(body, "sk-live") {
		t.Errorf("the refusal repeats the secret: %s", body)
	}
	admin.want(200, put, service(both+secret), ifMatch(2))
	owner.want(403, put, service(`"upstream":"http://127.0.0.1:3",`+secret), ifMatch(3))
	owner.want(403, put, service(secret), ifMatch(3))
	owner.want(200, put, service(both+secret+`,"timeout":"2m"`), ifMatch(3))
}
