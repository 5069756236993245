package api_test

import (
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

// A schema is named after its Go type and package, so a rename or a move would break generated clients.
func TestPublishedSchemasKeepTheirNames(t *testing.T) {
	schemas := api.Mount(http.NewServeMux(), &api.Backend{}).OpenAPI().Components.Schemas.Map()
	for name := range strings.FieldsSeq(string(must(os.ReadFile("testdata/schema_names.txt")))) {
		if schemas[name] == nil {
			t.Errorf("the OpenAPI document has lost the schema %s; if its type was renamed or moved, keep the name in schemaName", name)
		}
	}
}
