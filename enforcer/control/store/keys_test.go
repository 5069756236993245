package store_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

func warnsOfFirstKey(result store.Result) bool {
	return strings.Contains(strings.Join(result.Notices, "\n"), "identity.key_headers")
}

func TestOnlyTheFirstKeySaysWhatWillChange(t *testing.T) {
	hash := strings.Repeat("ab", 32)
	keyed := strings.Replace(base, "cidr: 198.18.7.0/24", "key_sha256: "+hash, 1)
	onBothEngines(t, func(f fixture) {
		f.apply(base, ada)
		trial := ada
		trial.DryRun = true
		put := must(f.Put(f.Context(), rules.Object{Kind: rules.KindCredential, ID: "contoso/web/put", Body: []byte(`{"key_sha256":"` + hash + `"}`)}, trial))
		if !warnsOfFirstKey(put) || !warnsOfFirstKey(f.apply(keyed, trial)) {
			f.Error("a PUT or an apply of the first key says nothing")
		}
		if warnsOfFirstKey(f.apply(keyed+"identity: {key_headers: [X-Api-Key]}", trial)) {
			f.Error("there is a notice although key_headers is set")
		}
		if must(f.reopened().Snapshot(f.Context())).ChecksKeys() {
			f.Error("keys are checked before there is one")
		}
		for _, name := range []string{"first", "second"} {
			_, made, err := f.reopened().CreateKey(f.Context(), store.NewKey{Tenant: "contoso", Application: "web", Name: name}, ada)
			if warnsOfFirstKey(must(made, err)) != (name == "first") {
				f.Errorf("the %s key has the notices %q", name, made.Notices)
			}
			must(f.RevokeKey(f.Context(), "contoso/web/"+name, ada))
		}
		if !must(f.reopened().Snapshot(f.Context())).ChecksKeys() {
			f.Error("keys are no longer checked")
		}
	})
}
