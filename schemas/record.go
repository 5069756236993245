// Package schemas defines what travels between tollbook's parts: the access
// record, the seals and counter reports that accompany a stream of records,
// their JSON codec and JSON Schema, and the ClickHouse tables that hold them.
//
// Fields are only ever added. A decoder ignores fields it does not know and
// refuses a format version newer than its own.
package schemas

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

// Version is the format version of every message that this package writes.
const Version = 1

// Kafka topics. Messages on both are keyed by their stream.
const (
	// AccessTopic carries one [Record] per message.
	AccessTopic = "tollbook.access.v1"
	// NotesTopic carries one [Note] per message. Seals and counter reports share
	// it so that a stored seal implies that the reports before it were stored.
	NotesTopic = "tollbook.notes.v1"
)

// Bounds on a record. They keep it far below Kafka's message size, and each
// number exact in readers that parse JSON numbers as doubles.
const (
	MaxTextBytes = 1024                  // any one string
	MaxListed    = 64                    // meters, and shadow rules
	MaxQuantity  = 1_000_000_000_000_000 // units, bytes, a meter, a duration, a seq
	MaxTimeUS    = 4_102_444_800_000_000 // 2100-01-01, exclusive; ClickHouse's DateTime ends in 2106
	maxStatus    = 999
)

// QuarterUS is the length of a quarter hour, the unit of seals and rollups.
// Every time zone's midnight falls on a quarter hour.
const QuarterUS = int64(15 * time.Minute / time.Microsecond)

// QuarterOf returns the start of the quarter hour that holds timeUS.
func QuarterOf(timeUS int64) int64 { return timeUS - timeUS%QuarterUS }

// Verdict is what the enforcer did with a request.
type Verdict string

// The verdicts.
const (
	Allow Verdict = "allow"
	Deny  Verdict = "deny"
	Shed  Verdict = "shed"
)

// Scope is the kind of limit that refused a request.
type Scope string

// The scopes.
const (
	ScopeCredential  Scope = "credential"
	ScopeApplication Scope = "application"
	ScopeTenant      Scope = "tenant"
	ScopeRoute       Scope = "route"
	ScopeConcurrency Scope = "concurrency"
	ScopeOverload    Scope = "overload"
	ScopeAuth        Scope = "auth"
)

// Tier orders plans for shedding: free goes first.
type Tier string

// The tiers.
const (
	Free       Tier = "free"
	Paid       Tier = "paid"
	Enterprise Tier = "enterprise"
)

// Record is one decided request. (Stream, Seq) identifies it everywhere.
type Record struct {
	V      int    `json:"v"`
	Stream string `json:"stream"`
	Seq    uint64 `json:"seq"` // from 1, without gaps

	// TimeUS is when the request ended. It was decided DurationUS earlier.
	TimeUS     int64  `json:"time_us"`
	DurationUS uint64 `json:"duration_us"`

	Tenant      string `json:"tenant"`
	Application string `json:"application"`
	Credential  string `json:"credential"` // its name, never its secret
	Plan        string `json:"plan"`
	Tier        Tier   `json:"tier"`

	Service string `json:"service"`
	API     string `json:"api"` // the route's pattern, never the URL

	Verdict  Verdict  `json:"verdict"`
	Scope    Scope    `json:"scope,omitempty"`
	Policy   string   `json:"policy,omitempty"`
	Shadow   []string `json:"shadow,omitempty"` // shadow rules that would have refused
	Degraded bool     `json:"degraded,omitempty"`

	// Units is the route's cost, whatever the verdict. Only an allow spends it.
	Units        uint64            `json:"units"`
	Meters       map[string]uint64 `json:"meters,omitempty"`
	Status       uint64            `json:"status"` // 0 when the gateway never saw the response
	Bytes        uint64            `json:"bytes"`  // of the response body
	RetryAfterMS uint64            `json:"retry_after_ms,omitempty"`
	// Unbilled marks a status that the plan does not bill, or a request that never
	// reached the service, so that no reader needs the plan to know what is billable.
	Unbilled bool `json:"unbilled,omitempty"`

	Node      string `json:"node"`
	Region    string `json:"region,omitempty"`
	Snapshot  uint64 `json:"snapshot"`
	RequestID string `json:"request_id"`
}

// Billable reports whether the request counts toward an invoice.
func (r *Record) Billable() bool {
	return r.Verdict == Allow && r.Status < 500 && !r.Unbilled
}

const textFields = 13

// texts lists the plain string fields, in the order of textNames and of the hash.
func (r *Record) texts() [textFields]*string {
	return [...]*string{
		&r.Stream, &r.Tenant, &r.Application, &r.Credential, &r.Plan, (*string)(&r.Tier), &r.Service, &r.API,
		(*string)(&r.Scope), &r.Policy, &r.Node, &r.Region, &r.RequestID,
	}
}

var textNames = [textFields]string{
	"stream", "tenant", "application", "credential", "plan", "tier", "service", "api",
	"scope", "policy", "node", "region", "request_id",
}

const quantityFields = 6

// quantities lists the numbers bounded by MaxQuantity, in the order of quantityNames and of the hash.
func (r *Record) quantities() [quantityFields]*uint64 {
	return [...]*uint64{&r.Seq, &r.DurationUS, &r.Units, &r.Bytes, &r.RetryAfterMS, &r.Snapshot}
}

var quantityNames = [quantityFields]string{"seq", "duration_us", "units", "bytes", "retry_after_ms", "snapshot"}

// Clamp forces the record's text and numbers into the format's bounds. A writer
// calls it before Hash, because a record that its reader refused, or read back
// with other text, would be a gap in the books.
func (r *Record) Clamp() {
	for _, s := range r.texts() {
		if *s != "" && !validText(*s) {
			*s = clampText(*s)
		}
	}
	for _, n := range r.quantities() {
		*n = min(*n, MaxQuantity)
	}
	r.TimeUS = min(max(r.TimeUS, 1), MaxTimeUS-1)
	r.Status = min(r.Status, maxStatus)
	if r.checkLists() == nil {
		return
	}
	// The lists may be shared with the caller, so they are rebuilt, not edited.
	var shadow []string
	for _, id := range r.Shadow[:min(len(r.Shadow), MaxListed)] {
		shadow = append(shadow, clampText(id))
	}
	meters, names := map[string]uint64{}, r.MeterNames(nil)
	for _, name := range names[:min(len(names), MaxListed)] {
		meters[clampText(name)] = min(r.Meters[name], MaxQuantity)
	}
	r.Shadow, r.Meters = shadow, meters
}

func validText(s string) bool { return len(s) <= MaxTextBytes && utf8.ValidString(s) }

func clampText(s string) string {
	if validText(s) {
		return s
	}
	s = strings.ToValidUTF8(s, "\uFFFD")
	return strings.ToValidUTF8(s[:min(len(s), MaxTextBytes)], "")
}

// check refuses a decoded record that is outside the format's bounds.
func (r *Record) check() error {
	if err := checkEnvelope(r.V, r.Stream); err != nil {
		return err
	}
	switch {
	case r.Seq == 0:
		return fmt.Errorf("seq is missing or 0; it starts at 1")
	case r.TimeUS <= 0 || r.TimeUS >= MaxTimeUS:
		return fmt.Errorf("time_us %d is not between 1970 and 2100", r.TimeUS)
	case r.Verdict != Allow && r.Verdict != Deny && r.Verdict != Shed:
		return fmt.Errorf("verdict %.40q is not allow, deny or shed", r.Verdict)
	case r.Status > maxStatus:
		return fmt.Errorf("status %d is over %d", r.Status, maxStatus)
	}
	for i, s := range r.texts() {
		if len(*s) > MaxTextBytes {
			return fmt.Errorf("%s is longer than %d bytes", textNames[i], MaxTextBytes)
		}
	}
	for i, n := range r.quantities() {
		if *n > MaxQuantity {
			return fmt.Errorf("%s %d is over %d", quantityNames[i], *n, MaxQuantity)
		}
	}
	return r.checkLists()
}

func (r *Record) checkLists() error {
	if len(r.Shadow)+len(r.Meters) == 0 {
		return nil
	}
	if len(r.Shadow) > MaxListed || len(r.Meters) > MaxListed {
		return fmt.Errorf("more than %d shadow rules or meters", MaxListed)
	}
	for _, id := range r.Shadow {
		if !validText(id) {
			return fmt.Errorf("a shadow rule's id is not text of at most %d bytes", MaxTextBytes)
		}
	}
	for name, n := range r.Meters {
		if !validText(name) || n > MaxQuantity {
			return fmt.Errorf("meter %.40q has a name over %d bytes or a value over %d", name, MaxTextBytes, MaxQuantity)
		}
	}
	return nil
}

// The meters that every route has.
const (
	MeterRequests = "requests"
	MeterUnits    = "units"
	MeterBytes    = "bytes"
)

// AnonymousPrefix starts the name of every anonymous tenant, and of no other.
const AnonymousPrefix = "ip:"
