package server

import (
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/billing/stripe"
	"github.com/tollbook/tollbook/billing/webhook"
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/producer"
)

// Role is one of the jobs that a process can have.
type Role string

// The roles.
const (
	Gateway  Role = "gateway"  // decides and records requests
	Consumer Role = "consumer" // moves records from Kafka to ClickHouse
	Control  Role = "control"  // serves the API, verifies seals and rolls up
	// Allocator shares limits among gateways. Where no process has the role, the control role stands in.
	Allocator Role = "allocator"
)

var allRoles = []Role{Gateway, Consumer, Control, Allocator}

// Options says what a process does, and with which engines.
type Options struct {
	Dir   string
	Roles []Role
	// Temporary marks a server that lives for one command. It serves no traffic,
	// and other commands wait for it to end instead of using it.
	Temporary bool

	// Config is applied at the start if it has changed. It may be nil.
	Config *rules.Config
	// ConfigName is the name by which the store knows that file.
	ConfigName string

	Listen, Admin string
	// ForwardAuth and Envoy are where other proxies ask for decisions, if anywhere.
	ForwardAuth, Envoy string
	// OutcomeLogs are the access logs of Caddy or Traefik, which the gateway follows for outcomes.
	OutcomeLogs []string
	// TLSCert and TLSKey are PEM files. With them, every listener takes TLS alone.
	TLSCert, TLSKey string
	// Trust is the TLS configuration with which a gateway reaches the control role and the allocators. It may be nil.
	Trust *tls.Config
	// Portal is where tenants alone are served, if anywhere. PortalURL is how they reach it, for links.
	Portal, PortalURL string
	// PagePatience, unless it is 0, is how long finance's pages wait for a slow part before they open without it.
	PagePatience time.Duration
	// Services is the services that the gateway serves. Empty means all.
	Services        []string
	Upstream        string
	UpstreamSecrets []string // nil means the default
	Node, Region    string
	WaitBudget      time.Duration
	// DrainDelay is how long a gateway that is stopping stays open while it says that it is not ready.
	// GracePeriod is how long its requests may then take to end, or [DefaultGracePeriod] if 0.
	DrainDelay, GracePeriod time.Duration
	// Advertise is the URL at which gateways reach this process's allocator.
	Advertise  string
	SpoolBytes int64
	WhenFull   producer.FullPolicy

	// Each engine that is not named here is embedded.
	Kafka, ClickHouse, Postgres string
	// Control is the admin URL of the control role, for a gateway apart from it.
	Control string

	// EventsTopic is a topic of the user's from which the control role takes events, if any. EventsKafka
	// is its cluster if that is not Kafka, and EventsGroup the consumer group if that is not the default.
	EventsTopic, EventsKafka, EventsGroup string

	// Issuer is the seller that exports name. Webhook is where the control role sends events, or nil.
	Issuer  string
	Webhook *webhook.Endpoint
	// Stripe is the account that the control role pushes invoices to, or nil.
	Stripe *stripe.Account

	// AdminToken is generated into Dir if it is empty.
	AdminToken, NodeToken string

	Logger   *slog.Logger
	Progress io.Writer
}

// ErrOptions marks options that cannot work together.
var ErrOptions = errors.New("wrong options")

func (o *Options) has(role Role) bool { return slices.Contains(o.Roles, role) }

func (o *Options) keepsBooks() bool { return o.has(Consumer) || o.has(Control) }

func (o *Options) usesDir() bool { return o.has(Gateway) || o.has(Control) }

// Fleet reports whether other processes may share the control store.
func (o *Options) Fleet() bool { return o.Postgres != "" || o.Control != "" }

// alone reports whether the gateway is the only one, and so can count exactly by itself.
// That holds with an embedded broker, which no other gateway can reach.
func (o *Options) alone() bool {
	return o.Temporary || o.Kafka == "" && !o.has(Allocator)
}

// answersProxies reports whether the process decides requests that another proxy serves.
func (o *Options) answersProxies() bool {
	return o.has(Gateway) && (o.ForwardAuth != "" || o.Envoy != "")
}

func (o *Options) scheme() string {
	if o.TLSCert != "" {
		return "https://"
	}
	return "http://"
}

// Check returns an error that wraps [ErrOptions] if the options cannot work together.
func (o *Options) Check() error {
	wrong := func(format string, args ...any) error {
		return fmt.Errorf("%w: %s", ErrOptions, fmt.Sprintf(format, args...))
	}
	for _, role := range o.Roles {
		if !slices.Contains(allRoles, role) {
			return wrong("--roles takes gateway, consumer, control and allocator, not %.40q", role)
		}
	}
	if _, err := nodewire.Cluster(o.Services); err != nil {
		return wrong("--services: %v", err)
	}
	if _, err := client.New(o.Control, ""); o.Control != "" && err != nil {
		return wrong("--control: %v", err)
	}
	if _, err := client.New(o.Advertise, ""); o.Advertise != "" && err != nil {
		return wrong("--advertise: %v", err)
	}
	for _, l := range [][2]string{{"--listen", o.Listen}, {"--admin", o.Admin}, {"--portal", o.Portal}, {"--forward-auth", o.ForwardAuth}, {"--envoy", o.Envoy}} {
		if _, _, err := net.SplitHostPort(l[1]); l[1] != "" && err != nil {
			return wrong("%s takes a host and a port such as 127.0.0.1:8080, or :8080 for every interface, not %.80q", l[0], l[1])
		}
	}
	// Only the control role reads the topic. A fleet may give the other roles the same variables.
	if o.has(Control) && o.EventsTopic+o.EventsKafka+o.EventsGroup != "" {
		if _, err := o.TopicOfEvents(); err != nil {
			return wrong("%v", err)
		}
	}
	remoteControl := o.has(Gateway) && !o.has(Control)
	switch {
	case len(o.Roles) == 0:
		return wrong("--roles needs at least one of gateway, consumer, control and allocator")
	case !o.has(Gateway) && (o.ForwardAuth != "" || o.Envoy != "" || len(o.Services) > 0):
		return wrong("--forward-auth, --envoy and --services are for a gateway; add it to --roles")
	case len(o.OutcomeLogs) > 0 && o.ForwardAuth == "":
		return wrong("--outcome-log is the log of a proxy that asks at --forward-auth; add that")
	case o.has(Consumer) != o.has(Control) && (o.Kafka == "" || o.ClickHouse == "" || o.Postgres == ""):
		return wrong("a consumer and the control role in separate processes need --kafka, --clickhouse and --postgres, since embedded engines serve one process")
	case remoteControl && (o.Kafka == "" || o.Control == "" || o.NodeToken == ""):
		return wrong("a gateway apart from the control role needs --kafka, --control and TOLLBOOK_NODE_TOKEN")
	case o.has(Allocator) && !o.has(Control) && o.Postgres == "":
		return wrong("an allocator apart from the control role needs --postgres")
	case o.WaitBudget < 0 || o.WaitBudget > time.Second:
		return wrong("--wait-budget takes 0 to 1s, not %v", o.WaitBudget)
	case o.DrainDelay < 0:
		return wrong("--drain-delay takes 0 or more, not %v", o.DrainDelay)
	case o.Control != "" && !remoteControl:
		return wrong("--control is for a gateway without the control role; add --roles gateway")
	case o.Postgres != "" && o.keepsBooks() && (o.Kafka == "" || o.ClickHouse == ""):
		return wrong("--postgres makes a fleet, whose members must also share --kafka and --clickhouse")
	case o.Config != nil && o.Fleet():
		return wrong("a fleet does not take --config, so that an old process cannot undo a change; use `tollbook apply`")
	case (o.TLSCert == "") != (o.TLSKey == ""):
		return wrong("TLS needs both --tls-cert and --tls-key")
	case o.NodeToken != "" && o.NodeToken == o.AdminToken:
		return wrong("the node token must differ from the admin token")
	case o.Portal != "" && !o.has(Control):
		return wrong("--portal is for the control role; add it to --roles")
	case o.PortalURL != "" && !isOrigin(o.PortalURL):
		return wrong("--portal-url takes a URL with no path, such as https://usage.example.com")
	}
	return nil
}

// isOrigin reports whether text is an http or https URL with nothing after its host.
func isOrigin(text string) bool {
	u, err := url.Parse(text)
	return err == nil && (u.Scheme == "http" || u.Scheme == "https") && u.Host != "" && strings.TrimSuffix(text, "/") == u.Scheme+"://"+u.Host
}
