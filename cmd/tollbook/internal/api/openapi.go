package api

import (
	"cmp"
	"encoding/json"
	"net/http"
	"path"
	"reflect"
	"slices"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/strictjson"
	"github.com/tollbook/tollbook/schemas"
)

func contentOf[T any](doc *huma.OpenAPI, mediaType string) map[string]*huma.MediaType {
	return map[string]*huma.MediaType{mediaType: {Schema: doc.Components.Schemas.Schema(reflect.TypeFor[T](), true, "")}}
}

// describeWrite adds to a registered write what its handler's signature does not show.
func describeWrite[V any](doc *huma.OpenAPI, registered huma.Operation) {
	item := doc.Paths[registered.Path]
	op := map[string]*huma.Operation{http.MethodPut: item.Put, http.MethodPost: item.Post, http.MethodDelete: item.Delete}[registered.Method]
	done := op.Responses["200"]
	if op.Method == http.MethodPut {
		op.RequestBody.Content = contentOf[V](doc, "application/json")
	}
	if op.Method != http.MethodDelete {
		op.Responses["201"] = &huma.Response{Description: "There was no such object before.", Headers: done.Headers, Content: done.Content}
	}
	const problem = "application/problem+json"
	op.Responses["412"] = &huma.Response{Description: "The precondition failed.", Headers: done.Headers, Content: contentOf[Stale[V]](doc, problem)}
	op.Responses["428"] = &huma.Response{Description: "There is no precondition.", Content: contentOf[huma.ErrorModel](doc, problem)}
}

// describeConfig gives schemas to the configuration's types that decode themselves.
func describeConfig(registry huma.Registry) {
	alias[strictjson.List[string], oneOrMany[string]](registry)
	alias[strictjson.List[rules.CIDR], oneOrMany[rules.CIDR]](registry)
	alias[strictjson.List[rules.Limit], oneOrMany[rules.Limit]](registry)
	alias[strictjson.List[price.Price], oneOrMany[price.Price]](registry)
	alias[strictjson.List[price.Contract], oneOrMany[price.Contract]](registry)
	alias[strictjson.List[price.ChargeChange], oneOrMany[price.ChargeChange]](registry)
	alias[strictjson.List[price.Discount], oneOrMany[price.Discount]](registry)
	alias[rules.Upstreams, oneOrMany[string]](registry)
	alias[rules.PlanList, planList](registry)
	alias[rules.BillableList, billableList](registry)
	alias[rules.Mode, mode](registry)
	alias[rules.FailMode, failMode](registry)
	alias[rules.Algorithm, algorithm](registry)
	alias[price.Model, model](registry)
	alias[price.Aggregate, aggregate](registry)
	alias[schemas.Quantity, quantity](registry)
	alias[price.Quantity, lineQuantity](registry)
	alias[json.Number, signedQuantity](registry)
	// A tenant's applications have routes of their own.
	tenant := registry.Schema(reflect.TypeFor[TenantView](), false, "")
	delete(tenant.Properties, "applications")
	tenant.PrecomputeMessages() // which also lists the properties
	delete(registry.Map(), "rules.Application")
	delete(registry.Map(), "rules.Credential")
}

func alias[T any, As huma.SchemaProvider](registry huma.Registry) {
	registry.RegisterTypeAlias(reflect.TypeFor[T](), reflect.TypeFor[As]())
}

type (
	oneOrMany[T any] struct{}
	planList         struct{}
	billableList     struct{}
	mode             struct{}
	failMode         struct{}
	algorithm        struct{}
	model            struct{}
	aggregate        struct{}
	quantity         struct{}
	lineQuantity     struct{}
	signedQuantity   struct{}
)

func (oneOrMany[T]) Schema(registry huma.Registry) *huma.Schema {
	one := registry.Schema(reflect.TypeFor[T](), true, "")
	return &huma.Schema{OneOf: []*huma.Schema{{Type: huma.TypeArray, Items: one}, one}}
}

func (quantity) Schema(huma.Registry) *huma.Schema {
	return &huma.Schema{Type: huma.TypeNumber, Minimum: new(0.0), Description: "Exact, with up to 18 decimal places."}
}

func (lineQuantity) Schema(huma.Registry) *huma.Schema {
	return &huma.Schema{Type: huma.TypeString, Pattern: `^[0-9]+(\.[0-9]+)?$`}
}

func (signedQuantity) Schema(huma.Registry) *huma.Schema {
	return &huma.Schema{Type: huma.TypeNumber, Description: "Exact, with up to 18 decimal places."}
}

func (aggregate) Schema(huma.Registry) *huma.Schema {
	return enum(price.Sum, price.Max, price.Latest, price.Unique)
}

func (planList) Schema(registry huma.Registry) *huma.Schema {
	s := oneOrMany[rules.DatedPlan]{}.Schema(registry)
	s.OneOf = append(s.OneOf, &huma.Schema{Type: huma.TypeString})
	return s
}

func (billableList) Schema(registry huma.Registry) *huma.Schema {
	return &huma.Schema{AnyOf: slices.Concat(oneOrMany[string]{}.Schema(registry).OneOf, oneOrMany[rules.DatedStatuses]{}.Schema(registry).OneOf)}
}

func (mode) Schema(huma.Registry) *huma.Schema { return enum(rules.Shadow, rules.Enforce) }

func (failMode) Schema(huma.Registry) *huma.Schema { return enum(rules.FailOpen, rules.FailStatic) }

func (algorithm) Schema(huma.Registry) *huma.Schema {
	return enum(rules.TokenBucket, rules.FixedWindow)
}

func (model) Schema(huma.Registry) *huma.Schema {
	return enum(price.ModelUnit, price.ModelGraduated, price.ModelVolume, price.ModelPackage)
}

func enum[T ~string](values ...T) *huma.Schema {
	s := &huma.Schema{Type: huma.TypeString}
	for _, value := range values {
		s.Enum = append(s.Enum, string(value))
	}
	return s
}

// describeQuoted corrects the schemas of fields tagged `json:",string"`, which huma takes for numbers.
func describeQuoted(registry huma.Registry) {
	for name, schema := range registry.Map() {
		t := registry.TypeFromRef("#/components/schemas/" + name)
		if t == nil || t.Kind() != reflect.Struct {
			continue
		}
		for _, field := range reflect.VisibleFields(t) {
			if tag := strings.Split(field.Tag.Get("json"), ","); slices.Contains(tag[1:], "string") {
				schema.Properties[tag[0]] = &huma.Schema{Type: huma.TypeString, Pattern: "^[0-9]+$"}
				schema.PrecomputeMessages()
			}
		}
	}
}

// publishedAs has the schema names of packages and types that have moved, which generated clients rely on.
var publishedAs = map[string]string{
	"books": "consumers", "proof": "consumers", "logs": "backfill",
	"price.Price": "rules.Price", "price.Charge": "rules.Charge", "price.TierTerms": "rules.PriceTier",
	"audit.Entry": "store.AuditEntry", "controldb.Change": "store.Change", "nodes.Node": "store.Node",
	"rollouts.Rollout": "store.Rollout", "rollouts.Stage": "store.Stage", "tokens.Grant": "store.Grant", "tokens.Token": "store.Token",
}

// schemaName names a type's schema after its package too, so that types of one name stay apart.
// A type that has moved keeps the name under which it was published.
func schemaName(t reflect.Type, hint string) string {
	for t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	if t == reflect.TypeFor[struct{}]() {
		return "Empty" // its hint has characters that OpenAPI does not allow in a name
	}
	name := huma.DefaultSchemaNamer(t, hint)
	pkg := path.Base(strings.TrimSuffix(t.PkgPath(), "/v2"))
	if pkg != "." && pkg != "api" && pkg != "huma" {
		return cmp.Or(publishedAs[pkg+"."+name], cmp.Or(publishedAs[pkg], pkg)+"."+name)
	}
	return name
}
