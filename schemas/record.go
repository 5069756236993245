// Package schemas defines what travels between tollbook's parts: the record, the seals and
// counter reports that accompany a stream of records, their encodings, and the ClickHouse
// tables that hold them. A record is a row in the spool, part of a columnar batch in Kafka,
// and JSON wherever people read it.
//
// Fields are only ever added. A decoder refuses a format version newer than its own.
package schemas

import "time"

// The format versions that this package writes.
const (
	RecordVersion = 2
	NoteVersion   = 1
)

// Kafka topics. Messages on all of them are keyed by their stream.
const (
	// AccessTopic carries one [Batch] of records per message.
	AccessTopic = "tollbook.access.v2"
	// EventsTopic carries batches too, of the streams that hold events. They are apart, because
	// loading them needs every shard of the warehouse, and requests must not wait for that.
	EventsTopic = "tollbook.events.v2"
	// AccessTopicV1 carries one version 1 [Record] per message, as JSON. It is read where it exists, and never written.
	AccessTopicV1 = "tollbook.access.v1"
	// NotesTopic carries one [Note] per message. Seals and counter reports share
	// it so that a stored seal implies that the reports before it were stored.
	NotesTopic = "tollbook.notes.v1"
)

// Bounds on a record. They keep it far below Kafka's message size, and each
// number exact in readers that parse JSON numbers as doubles.
const (
	MaxTextBytes  = 1024 // any one string
	MaxListed     = 64   // meters, unread meters, and shadow rules
	MaxDimensions = 16
	MaxQuantity   = 1_000_000_000_000_000 // units, bytes, a meter, a duration, a seq
	MaxTimeUS     = 4_102_444_800_000_000 // 2100-01-01, exclusive; ClickHouse's DateTime ends in 2106
	maxStatus     = 999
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
	// ScopeOutage is of a request that was shed because its node could not learn whether a ceiling had room.
	ScopeOutage Scope = "outage"
	// ScopeBalance is of a request that a prepaid balance could not cover.
	ScopeBalance Scope = "balance"
)

// Tier orders plans for shedding: free goes first.
type Tier string

// The tiers.
const (
	Free       Tier = "free"
	Paid       Tier = "paid"
	Enterprise Tier = "enterprise"
)

// Kind says what a record is of.
type Kind string

// The kinds of record. Only a request has a verdict.
const (
	KindRequest   Kind = ""          // a request that was decided
	KindEvent     Kind = "event"     // usage that another system reported
	KindAmendment Kind = "amendment" // the outcome of an earlier request, whose own record stays as it is
)

// Copy says whether an event repeats the source and id of an earlier one. Only the first counts.
type Copy string

// The kinds of copy.
const (
	NoCopy        Copy = ""
	SameCopy      Copy = "same"
	DifferingCopy Copy = "differs" // it has another tenant, type, meter or dimension
)

// Record is one request, event or amendment. (Stream, Seq) identifies it everywhere.
type Record struct {
	V      int    `json:"v"`
	Kind   Kind   `json:"kind,omitempty"`
	Stream string `json:"stream"`
	Seq    uint64 `json:"seq"` // from 1, without gaps

	// TimeUS is when it happened, which picks its period. That is when a request ended, DurationUS after it was decided.
	TimeUS int64 `json:"time_us"`
	// RecordedUS is when it was written to its stream, which the stream's watermark follows. It is 0 where that is TimeUS.
	RecordedUS int64  `json:"recorded_us,omitempty"`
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
	Units  uint64              `json:"units"`
	Meters map[string]Quantity `json:"meters,omitempty"`
	// UnreadMeters were expected and could not be read. Their quantity is unknown, and is not 0.
	UnreadMeters []string `json:"unread_meters,omitempty"`
	// Dimensions are named texts that a price may depend on, such as a model.
	Dimensions   map[string]string `json:"dimensions,omitempty"`
	Status       uint64            `json:"status"` // 0 when the gateway never saw the response
	Bytes        uint64            `json:"bytes"`  // of the response body
	RetryAfterMS uint64            `json:"retry_after_ms,omitempty"`
	// Unbilled marks a status that the plan does not bill, or a request that never
	// reached the service, so that no reader needs the plan to know what is billable.
	Unbilled bool `json:"unbilled,omitempty"`
	// AwaitsOutcome marks a request whose status, bytes and meters are to come in an amendment.
	AwaitsOutcome bool `json:"awaits_outcome,omitempty"`

	Node      string `json:"node"`
	Region    string `json:"region,omitempty"`
	Snapshot  uint64 `json:"snapshot"`
	RequestID string `json:"request_id"`

	// An event's source and id are its identity, which all its copies share.
	EventType   string `json:"event_type,omitempty"`
	EventSource string `json:"event_source,omitempty"`
	EventID     string `json:"event_id,omitempty"`
	// Copy is what the warehouse found when it loaded the event. It is in no spool, message or hash.
	Copy Copy `json:"copy,omitempty"`

	// An amendment names the record that it amends, and repeats its caller, route, units and request id.
	// Its TimeUS is when the outcome came, which is DurationUS after that record's.
	AmendsStream string `json:"amends_stream,omitempty"`
	AmendsSeq    uint64 `json:"amends_seq,omitempty"`
}

// Billable reports whether the record counts toward an invoice.
// A request that awaits its outcome is marked Unbilled, and its amendment is billed in its place.
func (r *Record) Billable() bool {
	return (r.Verdict == Allow || r.Kind != KindRequest) && r.Status < 500 && !r.Unbilled && r.Copy == NoCopy
}

// The meters that every route has.
const (
	MeterRequests = "requests"
	MeterUnits    = "units"
	MeterBytes    = "bytes"
)

// IsBuiltIn reports whether every route has a meter.
func IsBuiltIn(meter string) bool {
	return meter == MeterRequests || meter == MeterUnits || meter == MeterBytes
}

// MeterEvents counts the events of a type.
const MeterEvents = "events"

// AnonymousPrefix starts the name of every anonymous tenant, and of no other.
const AnonymousPrefix = "ip:"
