// Package rules holds what owners configure (plans, tenants, services and
// rules), validates it, and compiles it into the [Snapshot] that decisions read.
//
// A snapshot is immutable and always valid: every reference in it resolves.
// A change makes a new snapshot that shares all it did not touch with the old
// one. The package keeps no counters, and reads no clock and no file.
//
// To configure tollbook from Go, fill in a [Config] and call [Config.Validate].
// The compiled forms, such as [Quota], [Counter] and [Standing], are what an
// enforcer reads. They point into the snapshot, and must not be changed.
package rules

import (
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/strictjson"
	"github.com/tollbook/tollbook/schemas"
)

// Config is a whole configuration, in the shape of the file.
type Config struct {
	Settings
	Plans    map[string]Plan    `json:"plans,omitempty"`
	Tenants  map[string]Tenant  `json:"tenants,omitempty"`
	Services map[string]Service `json:"services,omitempty"`
	Rules    map[string]Rule    `json:"rules,omitempty"`
}

// DefaultName names the built-in plan, and the service of a configuration that has none.
const DefaultName = "default"

// Default returns the configuration used when there is no file: every caller
// is an anonymous tenant on a plan with no limits, and one route takes all.
func Default() *Config {
	return &Config{
		Settings: Settings{Anonymous: &Anonymous{Plan: DefaultName}},
		Plans:    map[string]Plan{DefaultName: {Tier: schemas.Free}},
	}
}

// Settings are the keys that belong to no plan, tenant, service or rule.
type Settings struct {
	// ShadowFor is how long a new rule must stay in shadow. Nil means 10 minutes.
	ShadowFor      *Duration             `json:"shadow_for,omitempty"`
	TrustedProxies strictjson.List[CIDR] `json:"trusted_proxies,omitempty"`
	Identity       *Identity             `json:"identity,omitempty"`
	// Anonymous admits callers with no credential. Nil refuses them.
	Anonymous *Anonymous `json:"anonymous,omitempty"`
	Retention *Retention `json:"retention,omitempty"`
	Invoicing *Invoicing `json:"invoicing,omitempty"`
	// Events lists the types of event that are taken, by their CloudEvents type.
	Events map[string]EventType `json:"events,omitempty"`
	// Rollout stages changes to rules. Nil sends them everywhere at once.
	Rollout *Rollout `json:"rollout,omitempty"`
	// EnforceOff keeps counting and recording, and refuses only bad credentials.
	// It is an operator's switch, so no file may set it.
	EnforceOff bool `json:"enforce_off,omitempty" file:"-"`
}

// Identity says where a request names its caller.
type Identity struct {
	// KeyHeaders are the headers that keys are read from, in order. Empty means [DefaultKeyHeaders].
	KeyHeaders strictjson.List[string] `json:"key_headers,omitempty"`
	// JWT lists the issuers whose tokens are accepted in Authorization.
	JWT strictjson.List[Issuer] `json:"jwt,omitempty"`
	// TenantHeader is where a trusted proxy names the tenant that it has authenticated.
	TenantHeader string `json:"tenant_header,omitempty"`
	DefaultPlan  string `json:"default_plan,omitempty"` // for tenants that are not configured
}

// Anonymous gives the plan of callers that have no credential.
type Anonymous struct {
	Plan string `json:"plan"`
}

// Retention says how long raw records are kept.
type Retention struct {
	RecordsAfterClose Duration `json:"records_after_close"`
}

// Plan is a tier, limits and prices that tenants share.
type Plan struct {
	Tier   schemas.Tier                 `json:"tier,omitempty"` // free if empty
	Limits Limits                       `json:"limits,omitzero"`
	Price  strictjson.List[price.Price] `json:"price,omitempty"`
	// Billable lists the statuses that are billed: classes such as 2xx, or codes such as 404.
	// With no list, all below 500 are, except 401, 403 and 429. The class 4xx includes those three.
	Billable BillableList `json:"billable,omitempty"`
	// Prepaid refuses a request whose cost the tenant's balance cannot cover.
	Prepaid bool `json:"prepaid,omitempty"`
	// OwnKeys lets a tenant make, rotate and revoke its keys, and is how many it may have.
	OwnKeys int `json:"own_keys,omitempty"`
}

// Limits are the limits of a plan, or a tenant's changes to them, by scope.
type Limits struct {
	Credential  strictjson.List[Limit] `json:"credential,omitempty"`
	Application strictjson.List[Limit] `json:"application,omitempty"`
	Tenant      strictjson.List[Limit] `json:"tenant,omitempty"`
}

// Limit is a token bucket (Rate), a calendar ceiling (Ceiling), a ceiling on money (Spend) or a
// number of requests in flight (Concurrency). Exactly one of the four is set.
type Limit struct {
	Name        string        `json:"name,omitempty"` // its scope's name if empty
	Rate        int64         `json:"rate,omitempty"`
	Ceiling     int64         `json:"ceiling,omitempty"`
	Spend       price.Decimal `json:"spend,omitempty"` // in the currency of the tenant's price
	Concurrency int64         `json:"concurrency,omitempty"`
	Per         Per           `json:"per,omitempty"`
	Burst       int64         `json:"burst,omitempty"` // Rate if 0
	Meter       string        `json:"meter,omitempty"` // counts this meter, not units
	FailMode    FailMode      `json:"failMode,omitempty"`
}

// Tenant is a customer.
type Tenant struct {
	Plan       PlanList   `json:"plan"`
	Timezone   string     `json:"timezone,omitempty"` // an IANA name; UTC if empty
	Starts     civil.Date `json:"starts,omitzero"`    // the first day served
	Ends       civil.Date `json:"ends,omitzero"`      // the first day no longer served
	Name       string     `json:"name,omitempty"`
	ExternalID string     `json:"external_id,omitempty"`
	// Invoicing is what its invoices say of it, besides its name.
	Invoicing *TenantInvoicing `json:"invoicing,omitempty"`
	// BillingDay is the day of the month on which its periods start. Nil means 1.
	BillingDay *int `json:"billing_day,omitempty"`
	// EarlierBillingDays is written by tollbook when BillingDay changes.
	EarlierBillingDays []civil.EarlierDay `json:"earlier_billing_days,omitempty" file:"-"`
	// Suspended refuses the tenant's requests. It is billed as before.
	Suspended bool `json:"suspended,omitempty"`
	// Contract changes the plan's price for this tenant. Each in a list replaces the one before, from its date.
	Contract strictjson.List[price.Contract] `json:"contract,omitempty"`
	// Override replaces the plan's limits of the same names, and adds the others.
	Override     Limits                 `json:"override,omitzero"`
	Applications map[string]Application `json:"applications,omitempty"`
	// OwnCap is a monthly spend limit that the tenant has set itself. It holds where it is lower than its plan's.
	OwnCap price.Decimal `json:"own_cap,omitempty" file:"-"`
	// Funds is written by tollbook after each top-up, by currency.
	Funds map[string]Funds `json:"funds,omitempty" file:"-"`
}

// Funds tells gateways how much of a balance they may serve in an outage. It is in ticks, and gives no money by itself.
type Funds struct {
	Granted int64 `json:"granted"` // ever, so it only rises
	Reached int64 `json:"reached"` // the balance after the last top-up
}

// DatedPlan is a plan that a tenant has from local midnight on a date.
type DatedPlan struct {
	Plan string     `json:"plan"`
	From civil.Date `json:"from,omitzero"`
}

// Application groups a tenant's credentials.
type Application struct {
	Credentials map[string]Credential `json:"credentials,omitempty"`
}

// Credential identifies a caller by a key's hash or by a network, never both.
type Credential struct {
	KeySHA256 string `json:"key_sha256,omitempty"`
	CIDR      CIDR   `json:"cidr,omitzero"`
	Expires   Expiry `json:"expires,omitzero"` // only a key does
}

// Service is an API behind the gateway.
type Service struct {
	Hosts    strictjson.List[string] `json:"hosts,omitempty"`
	Upstream Upstreams               `json:"upstream,omitempty"`
	// Timeout bounds the wait for an upstream's response header. Nil leaves that to the gateway.
	Timeout *Duration `json:"timeout,omitempty"`
	// UpstreamHeaders are added to each request for the upstream, in place of the client's.
	UpstreamHeaders map[string]Secret `json:"upstream_headers,omitempty"`
	Capacity        *Capacity         `json:"capacity,omitempty"`
	CORS            *CORS             `json:"cors,omitempty"`
	Routes          []Route           `json:"routes,omitempty"`
	// ForwardKey lets the upstream have the key or the JWT that identified the caller.
	ForwardKey bool `json:"forward_key,omitempty"`
}

// Capacity is the load above which a service sheds requests.
type Capacity struct {
	Concurrency int64    `json:"concurrency,omitempty"`
	Rate        int64    `json:"rate,omitempty"`
	Per         Per      `json:"per,omitempty"`
	QueueDelay  Duration `json:"queue_delay,omitempty"`
}

// Route is the requests that match one net/http pattern.
type Route struct {
	API         string               `json:"api"`
	Cost        *int64               `json:"cost,omitempty"` // 1 if nil
	Concurrency int64                `json:"concurrency,omitempty"`
	Usage       UsageFormat          `json:"usage,omitempty"`
	Meters      map[string]Meter     `json:"meters,omitempty"`
	Dimensions  map[string]Dimension `json:"dimensions,omitempty"`
	// MaxInputTokens is reserved for a request that refers to input outside its body.
	MaxInputTokens int64 `json:"max_input_tokens,omitempty"`
	// MaxOutputTokens is reserved, and passed on, for a request under a balance or a spend limit that names no maximum.
	MaxOutputTokens int64 `json:"max_output_tokens,omitempty"`
	// Timeout replaces the service's.
	Timeout *Duration `json:"timeout,omitempty"`
	// Exempt requests need no credential, meet no limit and cost nothing.
	Exempt bool `json:"exempt,omitempty"`
}

// Rule is a limit that an owner sets on some of the traffic.
type Rule struct {
	Scope     RuleScope `json:"scope"`
	Limit     Limit     `json:"limit"`
	Algorithm Algorithm `json:"algorithm,omitempty"`
	Mode      Mode      `json:"mode,omitempty"` // Shadow if empty
	FailMode  FailMode  `json:"failMode,omitempty"`
	Priority  int64     `json:"priority,omitempty"`
}

// RuleScope picks a rule's requests. All values of an empty field share one
// counter, and each value of a field set to [Each] has its own.
type RuleScope struct {
	Service     string `json:"service,omitempty"`
	API         string `json:"api,omitempty"`
	Plan        string `json:"plan,omitempty"`
	Tenant      string `json:"tenant,omitempty"`
	Application string `json:"application,omitempty"`
	Credential  string `json:"credential,omitempty"`
}

// Each makes a field of a [RuleScope] count every value separately.
const Each = "*"

// NamesOne reports whether a field of a rule's scope names one thing, and not all or [Each].
func NamesOne(field string) bool { return field != "" && field != Each }

// ScopeFields are the keys of a [RuleScope], in the order of its fields.
var ScopeFields = [...]string{"service", "api", "plan", "tenant", "application", "credential"}

// Values returns the scope's fields in the order of [ScopeFields].
func (s RuleScope) Values() [len(ScopeFields)]string {
	return [...]string{s.Service, s.API, s.Plan, s.Tenant, s.Application, s.Credential}
}

// Algorithm names how a rule counts. It follows from the limit, and may be left out.
type Algorithm string

// The algorithms.
const (
	TokenBucket Algorithm = "TOKEN_BUCKET" // a rate
	FixedWindow Algorithm = "FIXED_WINDOW" // a calendar ceiling
)

// Mode says whether a rule refuses requests or only marks their records.
type Mode string

// The modes.
const (
	Shadow  Mode = "SHADOW"
	Enforce Mode = "ENFORCE"
)

// FailMode says what a node does with a limit when it cannot reach an allocator.
type FailMode string

// The fail modes.
const (
	FailOpen   FailMode = "OPEN"
	FailStatic FailMode = "STATIC"
)
