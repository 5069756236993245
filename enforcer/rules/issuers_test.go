package rules_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules/config"
)

func TestAnIssuerIsCheckedBeforeAnyTokenComes(t *testing.T) {
	const rest = "audience: api, tenant_claim: org"
	for jwt, want := range map[string]string{
		"{issuer: https://id.test, " + rest + "}":                                                "",
		"[{issuer: 'http://[::1]:1/a', " + rest + "}, {issuer: http://localhost, " + rest + "}]": "",
		"{issuer: joe, jwks_url: https://id.test/keys, audience: [a, 12345], tenant_claim: org}": "",
		"{issuer: https://id.test, tenant_claim: org}":                                           "audience",
		"{issuer: https://id.test, audience: '', tenant_claim: org}":                             "audience",
		"{issuer: https://id.test, audience: api}":                                               "tenant_claim",
		"{issuer: https://id.test, tenants: [contoso, 42, partner-*], " + rest + "}":             "",
		"{issuer: https://id.test, tenants: [], " + rest + "}":                                   "the list is empty",
		"{issuer: https://id.test, tenants: , " + rest + "}":                                     "the list is empty",
		"{issuer: https://id.test, tenants: '*-eu', " + rest + "}":                               "only last",
		"{issuer: id.test, " + rest + "}":                                                        "not an https URL",
		"{issuer: http://id.test, " + rest + "}":                                                 "only for a loopback",
		"{issuer: https://id.test, jwks_url: http://127.0.0.1.test/, " + rest + "}":              "only for a loopback",
		"{issuer: https://id.test/.well-known/openid-configuration, " + rest + "}":               "ends before",
		"{issuer: https://id.test, audience: 'api ', tenant_claim: org}":                         "a space at an end",
		"[{issuer: https://id.test, " + rest + "}, {issuer: https://id.test, " + rest + "}]":     "listed twice",
	} {
		_, warnings, err := config.Parse("test", []byte("identity: {jwt: "+jwt+"}"))
		if want == "" && (err != nil || len(warnings) > 0) || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%s: got %v and %v, want %q", jwt, err, warnings, want)
		}
	}
}

func TestARuleMayNameWhatOnlyATokenHas(t *testing.T) {
	for _, c := range []struct {
		claims, scope string
		valid         bool
	}{
		{"", "application: jwt, credential: jwt", true},
		{"", "application: mobile", false},
		{", application_claim: azp", "application: mobile", true},
		{", application_claim: azp", "application: mobile, credential: ann", false},
		{", credential_claim: sub", "application: jwt, credential: ann", true},
	} {
		cfg, _, err := config.Parse("test", []byte("identity: {jwt: {issuer: https://id.test, audience: api, tenant_claim: org"+c.claims+`}}
plans: {p: {}}
tenants: {contoso: {plan: p}}
rules: {slow: {scope: {tenant: contoso, `+c.scope+"}, limit: {rate: 1, per: 1s}}}"))
		if err != nil {
			t.Fatal(err)
		}
		if err := cfg.Validate(); (err == nil) != c.valid {
			t.Errorf("%+v: %v", c, err)
		}
	}
}
