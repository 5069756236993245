// Package nodewire is what passes between a node and the control plane:
// snapshots one way, and reports the other.
//
// Both ends import it, so it links no store and no server. It says nothing of
// whether a snapshot is valid: the node finds that out by compiling it.
package nodewire

import (
	"context"
	"fmt"
	"io"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/clock"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// ReportEvery is the longest that a node goes without reporting.
	ReportEvery = 5 * time.Second
	// GoneAfter is how long a node may be silent and still count as live.
	GoneAfter = 20 * time.Second

	// maxServices is the most services that a node may name.
	maxServices = 100
	// MaxEarlier is the most streams in [Report.Earlier].
	MaxEarlier = 100
	// MaxNameBytes is the longest name of a node, a region or a service in a report.
	MaxNameBytes = 256
	// MaxProblemBytes is the longest [Report.Problem].
	MaxProblemBytes = 1000
)

// Control is the control plane as a node sees it.
type Control interface {
	// Register and Verified are the producer's registry.
	Register(ctx context.Context, stream schemas.Stream) error
	Verified(ctx context.Context, stream string) (schemas.Verified, error)
	// Next calls take with the update that the node lacks, unless the wait ends with none.
	Next(ctx context.Context, ask Ask, take func(Update) error) error
	Report(ctx context.Context, report Report) error
	// ExchangeSwitches works without the control store.
	ExchangeSwitches(ctx context.Context, held HeldSwitches) (SwitchNews, error)
}

// Host is what the tollbook command gives its own node, in place of addresses.
type Host struct {
	// Control is the control plane in this process. With one, the node caches no snapshot on disk.
	// If it is nil, the node uses its URL.
	Control Control
	Kafka   []kgo.Opt
	// Replicated is the producer's option of that name.
	Replicated bool
	// Unlisted is for a node that only delivers a spool. It sends no reports.
	Unlisted bool
	// ForwardAuth is for a node that will answer another proxy, so that its first report says so.
	ForwardAuth bool
	// Alone says that no other node can exist, so this one counts by itself, without leases.
	Alone bool
	// Recall gives a lone node the update that leads to an earlier snapshot. It may be nil.
	Recall func(ctx context.Context, ask Ask, number uint64, take func(Update) error) error
	// Allocator connects to the allocator in this process, if there is one. The others take AllocatorToken.
	Allocator      func(ctx context.Context, node, region string) (io.ReadWriteCloser, error)
	AllocatorToken string
	// Leasing is given the node's leases, unless it counts alone. It may be nil.
	Leasing func(*allocator.Node)
	// Clock is the time that the node goes by. If it is nil, that is [clock.System].
	Clock *clock.Clock
	// Waiting is told why the node has no snapshot yet. It may be nil.
	Waiting func(cause error)
}

// Version names one snapshot of one history. The zero Version is no snapshot.
type Version struct {
	Number uint64 `json:"snapshot" maximum:"9007199254740991"`
	// Mark is random, which tells apart stores that have reached the same number.
	Mark string `json:"mark" maxLength:"64"`
}

// String writes the number, a dot and the mark, or nothing for the zero Version.
func (v Version) String() string {
	if v == (Version{}) {
		return ""
	}
	return fmt.Sprintf("%d.%s", v.Number, v.Mark)
}

// ParseVersion reads what [Version.String] wrote.
func ParseVersion(text string) (Version, error) {
	if text == "" {
		return Version{}, nil
	}
	digits, mark, _ := strings.Cut(text, ".")
	number, err := strconv.ParseUint(digits, 10, 63)
	if err != nil {
		return Version{}, fmt.Errorf("%.80q is not a snapshot's number, a dot and its mark", text)
	}
	return Version{number, mark}, nil
}

// Ask is a node's request for its next update.
type Ask struct {
	// Since is what the node runs. If the store does not know it, the update is whole.
	Since Version
	// Seen is the last version that the node was offered, which is Since unless
	// it rejected one. There is no update while the store is still at Seen.
	Seen Version
	// Services is the node's cluster, sorted. Empty means all.
	Services []string
	// Region decides which versions of rules the node gets while they roll out.
	Region string
	Wait   time.Duration
}

// Update takes a node to a version.
type Update struct {
	Version
	// Whole says that the objects replace all that the node has. They then come
	// in the order of [rules.Kind.Rank], so that every prefix is a valid snapshot.
	Whole bool
	// HadKeys says that some credential has had a key, in this version or an earlier one.
	HadKeys  bool
	Services []string
	Region   string
	// Objects may be ranged over once, and ends at its first error.
	Objects iter.Seq2[rules.Object, error]
}

// Listed returns objects in the form that an [Update] has them.
func Listed(objects []rules.Object) iter.Seq2[rules.Object, error] {
	return func(yield func(rules.Object, error) bool) {
		for _, o := range objects {
			if !yield(o, nil) {
				return
			}
		}
	}
}

// Report is the status that a node sends to the control plane.
type Report struct {
	Stream   string   `json:"stream" pattern:"^[A-Za-z0-9_-]{1,64}$"`
	Name     string   `json:"name" maxLength:"256"`
	Region   string   `json:"region" maxLength:"256" required:"false"`
	Services []string `json:"services" maxItems:"100" required:"false" doc:"Empty for all."`
	Version
	Rejected       uint64   `json:"rejected,omitempty" maximum:"9007199254740991" doc:"The latest snapshot, if the node has rejected it."`
	RejectedRules  []string `json:"rejected_rules,omitempty" maxItems:"100" doc:"The rules that it found fault with."`
	Problem        string   `json:"problem,omitempty" maxLength:"1000" doc:"Why it was rejected, and whatever else is wrong."`
	SpoolUsedBytes int64    `json:"spool_used_bytes" minimum:"0" required:"false"`
	SpoolMaxBytes  int64    `json:"spool_max_bytes" minimum:"0" required:"false"`
	Replaces       string   `json:"replaces,omitempty" maxLength:"64" doc:"The stream that last ran in the node's directory."`
	Stopped        bool     `json:"stopped,omitempty"`
	ForwardAuth    bool     `json:"forward_auth,omitempty" doc:"The node answers another proxy, which serves the requests."`

	TakesOutcomes   bool  `json:"takes_outcomes,omitempty" doc:"No proxy is known to ask the node without announcing outcomes."`
	OutcomesAwaited int64 `json:"outcomes_awaited,omitempty" minimum:"0"`
	OutcomesOverdue int64 `json:"outcomes_overdue,omitempty" minimum:"0"`
	OutcomesLost    int64 `json:"outcomes_lost,omitempty" minimum:"0"`

	Trouble Trouble `json:"trouble,omitzero" required:"false"`

	// These bound what is lost if the node never comes back.
	TimeUS     int64    `json:"time_us,omitempty" minimum:"0" maximum:"9007199254740991" doc:"By the node's clock."`
	Seq        uint64   `json:"seq,omitempty" maximum:"9007199254740991" doc:"The last record that it has written."`
	Unrecorded uint64   `json:"unrecorded,omitempty" maximum:"9007199254740991" doc:"Requests that it has served with no record."`
	Headroom   uint64   `json:"headroom,omitempty" maximum:"9007199254740991" doc:"How many more it may serve before its next report."`
	Earlier    []string `json:"earlier,omitempty" maxItems:"100" doc:"Earlier streams in its spool that it is still delivering."`
}

// Trouble is what keeps a node from serving requests, or from recording them.
type Trouble struct {
	_ struct{} `additionalProperties:"true"` // a newer gateway may send more fields

	SpoolFull      bool   `json:"spool_full,omitempty" doc:"Its spool takes no more requests, or its disk has failed."`
	Unrecorded     uint64 `json:"unrecorded,omitempty" maximum:"9007199254740991" doc:"Requests that it has served with no record since it started."`
	Unavailable    uint64 `json:"unavailable,omitempty" maximum:"9007199254740991" doc:"Requests that it has itself answered with 503, since it last went 30 s without."`
	WhyUnavailable string `json:"why_unavailable,omitempty" maxLength:"1000" doc:"What it told the latest of those."`
}

// Cluster returns the names of services as an [Ask] has them: trimmed, sorted and each once.
func Cluster(services []string) ([]string, error) {
	var names []string
	for _, name := range services {
		if name = strings.TrimSpace(name); name == "" || name == rules.Each || len(name) > MaxNameBytes {
			return nil, fmt.Errorf("%.40q is not the name of a service; to serve all, name none", name)
		}
		names = append(names, name)
	}
	slices.Sort(names)
	if names = slices.Compact(names); len(names) > maxServices {
		return nil, fmt.Errorf("a node may name %d services, not %d; to serve all, name none", maxServices, len(names))
	}
	return names, nil
}
