package rules

import (
	"maps"
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/schemas"
)

// Meter says where a response or an event reports a quantity.
type Meter struct {
	Header string `json:"header,omitempty"`
	// JSON is a path in a response's body, in its server-sent events, or in an event's data.
	JSON string `json:"json,omitempty"`
	// Reserve is the most that one request uses. Limits hold that much until the request has ended.
	Reserve int64 `json:"reserve,omitempty"`
}

// Dimension says where a response or an event reports a text that a price may depend on.
type Dimension struct {
	Header string `json:"header,omitempty"`
	JSON   string `json:"json,omitempty"`
}

// UsageFormat names a model API whose responses give their meters with no other setting.
type UsageFormat string

// The usage formats.
const (
	OpenAI    UsageFormat = "openai"
	Anthropic UsageFormat = "anthropic"
)

// What every [UsageFormat] reports. The meters never overlap.
const (
	MeterInputTokens       = "input_tokens"
	MeterCachedInputTokens = "cached_input_tokens"
	MeterCacheWriteTokens  = "cache_write_tokens"
	MeterOutputTokens      = "output_tokens"
	DimensionModel         = "model"
)

// The defaults of a route's max_input_tokens and max_output_tokens.
const (
	DefaultMaxInputTokens  = 1_000_000
	DefaultMaxOutputTokens = 16_384
)

var (
	usageMeters     = []string{MeterInputTokens, MeterCachedInputTokens, MeterCacheWriteTokens, MeterOutputTokens}
	usageDimensions = []string{DimensionModel}
)

// HasMeter reports whether the route lists a meter, or its usage format gives it.
func (r *Route) HasMeter(name string) bool {
	_, listed := r.Meters[name]
	return listed || r.Usage != "" && slices.Contains(usageMeters, name)
}

// HasDimension reports whether the route lists a dimension, or its usage format gives it.
func (r *Route) HasDimension(name string) bool {
	_, listed := r.Dimensions[name]
	return listed || r.Usage != "" && slices.Contains(usageDimensions, name)
}

// readsResponse reports whether the route has any meter or dimension of its own.
func (r *Route) readsResponse() bool {
	return r.Usage != "" || len(r.Meters) > 0 || len(r.Dimensions) > 0
}

// RouteField is one of a route's own meters or dimensions, and where the response has it.
// At most one place is set. With none, only a handler gives the value.
type RouteField struct {
	Name    string
	Header  string // canonical
	Path    Path
	ByUsage bool // the route's usage format gives it
	Reserve uint64
}

// ReadsResponse reports whether the route has any meter or dimension of its own.
func (e *Endpoint) ReadsResponse() bool { return len(e.Meters) > 0 || len(e.Dimensions) > 0 }

// ReadsBody reports whether some meter or dimension is in the response's body.
func (e *Endpoint) ReadsBody() bool {
	inBody := func(f RouteField) bool { return f.ByUsage || f.Path != nil }
	return slices.ContainsFunc(e.Meters, inBody) || slices.ContainsFunc(e.Dimensions, inBody)
}

// hasMeter reports whether name is one of the route's own meters.
func (e *Endpoint) hasMeter(name string) bool {
	return slices.ContainsFunc(e.Meters, func(m RouteField) bool { return m.Name == name })
}

// compileFields joins the listed fields and those of the usage format, in order of name.
// A field that is listed with a place is read from there, whatever the format.
func compileFields[T interface{ source() Meter }](listed map[string]T, format UsageFormat, ofFormat []string) (fields []RouteField) {
	if format == "" {
		ofFormat = nil
	}
	names := slices.AppendSeq(slices.Clone(ofFormat), maps.Keys(listed))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		from := listed[name].source()
		path, _ := ParsePath(from.JSON) // the route is valid, so this fails only where there is no path
		fields = append(fields, RouteField{
			Name: name, Header: http.CanonicalHeaderKey(from.Header), Path: path,
			ByUsage: from.Header == "" && from.JSON == "" && slices.Contains(ofFormat, name), Reserve: uint64(from.Reserve),
		})
	}
	return fields
}

func (m Meter) source() Meter     { return m }
func (d Dimension) source() Meter { return Meter{Header: d.Header, JSON: d.JSON} }

func (r *Route) checkFields(p place) {
	oneOf(p.at("usage"), r.Usage, OpenAI, Anthropic)
	p.at("max_input_tokens").amount(r.MaxInputTokens)
	p.at("max_output_tokens").amount(r.MaxOutputTokens)
	if r.Usage == "" && (r.MaxInputTokens != 0 || r.MaxOutputTokens != 0) {
		p.failf("max_input_tokens and max_output_tokens go with usage; add that, or give a meter its own reserve")
	}
	if n := len(compileFields(r.Meters, r.Usage, usageMeters)); n > schemas.MaxListed {
		p.at("meters").failf("%d meters are too many; a route takes at most %d", n, schemas.MaxListed)
	}
	if n := len(compileFields(r.Dimensions, r.Usage, usageDimensions)); n > schemas.MaxDimensions {
		p.at("dimensions").failf("%d dimensions are too many; a route takes at most %d", n, schemas.MaxDimensions)
	}
	for _, name := range slices.Sorted(maps.Keys(r.Meters)) {
		checkField(p.at("meters", name), name, r.Meters[name])
		p.at("meters", name).ownMeter(name)
		p.at("meters", name, "reserve").amount(r.Meters[name].Reserve)
		if schemas.IsBuiltIn(name) {
			p.at("meters", name).failf("requests, units and bytes are built-in meters; choose another name")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(r.Dimensions)) {
		checkField(p.at("dimensions", name), name, r.Dimensions[name].source())
	}
}

func checkField(p place, name string, from Meter) {
	p.name(name)
	switch {
	case from.Header != "" && from.JSON != "":
		p.failf("a value is in a header or in the body; keep one of header and json")
	case from.Header != "":
		p.at("header").header(from.Header)
	case from.JSON != "":
		p.at("json").jsonPath(from.JSON)
	}
}
