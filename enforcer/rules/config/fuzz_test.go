package config_test

import (
	"encoding/json"
	"errors"
	"os"
	"reflect"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules/config"
)

// FuzzParse wants a problem that is placed in the file, or a configuration that reads the same as JSON.
func FuzzParse(f *testing.F) {
	example, err := os.ReadFile("../../../deploy/example/tollbook.yaml")
	if err != nil {
		f.Fatal(err)
	}
	for _, seed := range []string{string(example), clean, `{"plans": {"a": {"billable": ["2xx"]}}}`, "plans: {a: &a {tier: paid}, b: {<<: [*a]}}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		cfg, _, err := config.Parse("a.yaml", text)
		if err != nil {
			if e, ok := errors.AsType[*config.Error](err); !ok || len(e.Problems) == 0 || e.Problems[0].Line > len(text)+1 {
				t.Fatalf("%T: %v", err, err)
			}
			return
		}
		written, err := json.Marshal(cfg)
		if err != nil {
			t.Fatal(err)
		}
		if again, _, err := config.Parse("a.json", written); err != nil || !reflect.DeepEqual(again.Objects(), cfg.Objects()) {
			t.Fatalf("%s does not read the same: %v", written, err)
		}
	})
}
