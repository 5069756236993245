package rules_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
)

func TestMistakesAboutUpstreamsAreNamedAndNoSecretIsRepeated(t *testing.T) {
	for service, want := range map[string]string{
		`upstream: ""`:                                              "",
		`upstream: [http://a, b]`:                                   "give an http or https URL",
		`upstream: "http://a,http://b"`:                             "as a list",
		`upstream: [http://a, "http://A/"]`:                         "listed twice",
		`timeout: 0s`:                                               "above 0",
		`routes: [{api: /, timeout: 30}]`:                           "a number and a unit",
		`upstream_headers: {Authorization: Bearer sk-live}`:         "env, file",
		`upstream_headers: {Authorization: {env: sk-live}}`:         "not its value",
		`upstream_headers: {A: {env: A, prefix: Bearer sk-live}}`:   "one word",
		`upstream_headers: {A: {env: A, file: /a}}`:                 "exactly one",
		`upstream_headers: {A: {file: /etc/tollbook/upstream/../}}`: "absolute path",
		`upstream_headers: {a: {env: A}, A: {env: A}}`:              "given twice",
		`upstream_headers: {tollbook-tenant: {env: A}}`:             "sets Tollbook-Tenant itself",
	} {
		_, _, err := config.Parse("test", []byte("services: {api: {"+service+"}}"))
		if (err == nil) != (want == "") || err != nil && (!strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "sk-live")) {
			t.Errorf("%s gave %v, want %q", service, err, want)
		}
	}
}

func TestServicesThatShareOneOfTheirUpstreamsShareTheirPrices(t *testing.T) {
	for upstreams, want := range map[string]string{"[http://b, http://c]": "dear", "[http://c, http://d]": "cheap"} {
		cfg, _, err := config.Parse("test", []byte(`services:
  dear: {hosts: dear.test, upstream: [http://a, http://b], routes: [{api: /export, cost: 9}]}
  cheap: {hosts: cheap.test, upstream: `+upstreams+`}`))
		if err != nil {
			t.Fatal(err)
		}
		snapshot, err := rules.Compile(1, cfg)
		if err != nil {
			t.Fatal(err)
		}
		if got := snapshot.Route("cheap.test", "GET", "/export").Service; got != want {
			t.Errorf("with %s the request is of %s", upstreams, got)
		}
	}
}
