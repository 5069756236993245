package api

import (
	"bytes"
	"encoding"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// Propagation says whether every live node runs a version.
type Propagation string

// The states of propagation.
const (
	Pending  Propagation = "PENDING"
	Complete Propagation = "COMPLETE"
)

// State is what the store knows of an object besides its body. A request may
// carry it, so that what was read can be sent back, and it is ignored there.
type State struct {
	RuleID      string          `json:"ruleId,omitempty" readOnly:"true" doc:"A rule's id."`
	ID          string          `json:"id,omitempty" readOnly:"true" doc:"The id of any other kind."`
	Version     uint64          `json:"version,omitempty" readOnly:"true"`
	Snapshot    string          `json:"snapshot,omitempty" readOnly:"true" example:"v812" doc:"The snapshot that this version made."`
	Propagation Propagation     `json:"propagation,omitempty" readOnly:"true" enum:"PENDING,COMPLETE"`
	Stage       *rollouts.Stage `json:"stage,omitempty" readOnly:"true" doc:"Where a rule's rollout stands, if it has one."`
}

func (s *State) state() *State { return s }

func (s *State) forgetState() { *s = State{} }

func (v *RuleView) forgetState() { v.State, v.Effect = State{}, nil }

func stateOf(o store.Stored, p Propagation, stage *rollouts.Stage) State {
	s := State{ID: o.ID, Version: o.Version, Snapshot: snapshotName(o.Snapshot), Propagation: p, Stage: stage}
	if o.Kind == rules.KindRule {
		s.RuleID, s.ID = o.ID, ""
	}
	return s
}

func snapshotName(number uint64) string { return fmt.Sprintf("v%d", number) }

// A view is an object's body, with its state beside the body's own keys.
type (
	// RuleView is a rule.
	RuleView struct {
		State
		rules.Rule
		Effect *RuleEffect `json:"effect,omitempty" readOnly:"true" doc:"What it does now. Like the state, it is ignored in a request."`
	}
	// PlanView is a plan.
	PlanView struct {
		State
		rules.Plan
	}
	// TenantView is a tenant, without its applications.
	TenantView struct {
		State
		rules.Tenant
	}
	// ApplicationView is an application, which has only a name.
	ApplicationView struct{ State }
	// CredentialView is a credential.
	CredentialView struct {
		State
		rules.Credential
	}
	// ServiceView is a service.
	ServiceView struct {
		State
		rules.Service
	}
	// SettingsView is the settings.
	SettingsView struct {
		State
		rules.Settings
	}
)

type view[V any] interface {
	*V
	state() *State
	forgetState()
}

// Receipt is the answer to a write.
type Receipt struct {
	State
	Mode    rules.Mode `json:"mode,omitempty" doc:"A rule's, unless it was deleted."`
	Notices []string   `json:"notices,omitempty"`
	DryRun  bool       `json:"dry_run,omitempty" doc:"Nothing was stored."`

	Disables     []store.Disabled `json:"disables,omitempty" doc:"The enforced rules that a looser one replaces from this write on."`
	Confirmation string           `json:"confirmation,omitempty" doc:"The value of confirm that allows just those."`
}

// Page is objects in the order of their ids.
type Page[V any] struct {
	Items []V    `json:"items"`
	Next  string `json:"next"`
}

// Version is one version of an object.
type Version[V any] struct {
	Version  uint64    `json:"version"`
	Snapshot string    `json:"snapshot"`
	Time     time.Time `json:"time"`
	Actor    string    `json:"actor"`
	Reason   string    `json:"reason,omitempty"`
	Body     *V        `json:"body,omitempty" doc:"Absent if the version is a deletion."`
}

// VersionPage is versions, newest first.
type VersionPage[V any] struct {
	Versions []Version[V] `json:"versions"`
	Next     string       `json:"next"`
}

// storedForm checks a request's body against its view, and returns it as the
// store keeps it. No value is quoted in an error, since one may be a key.
func storedForm[V any, P view[V]](body []byte) (json.RawMessage, error) {
	body = bytes.TrimPrefix(body, []byte("\uFEFF")) // as Windows editors save a file
	if err := json.Unmarshal(body, new(json.RawMessage)); err != nil {
		return nil, huma.Error400BadRequest("the body is not JSON: " + err.Error())
	} else if !bytes.HasPrefix(bytes.TrimSpace(body), []byte("{")) {
		return nil, huma.Error422UnprocessableEntity("the body must be a JSON object")
	}
	var v V
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&v)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return nil, huma.Error422UnprocessableEntity(fmt.Sprintf("%s takes %s", wrong.Field[strings.LastIndexByte(wrong.Field, '.')+1:], jsonKind(wrong.Type)))
	} else if err != nil {
		return nil, huma.Error422UnprocessableEntity(strings.TrimPrefix(err.Error(), "json: "))
	}
	if key := emptyScopeKey(body); key != "" {
		return nil, huma.Error422UnprocessableEntity(fmt.Sprintf("scope.%s: %s", key, rules.EmptyScope))
	}
	P(&v).forgetState()
	return json.Marshal(v)
}

// emptyScopeKey finds a key of a rule's scope that is "", which decoding cannot tell from one left out.
func emptyScopeKey(body []byte) string {
	var rule struct{ Scope map[string]*string }
	_ = json.Unmarshal(body, &rule) // it has been decoded once
	for _, key := range slices.Sorted(maps.Keys(rule.Scope)) {
		if value := rule.Scope[key]; value != nil && *value == "" {
			return key
		}
	}
	return ""
}

func jsonKind(t reflect.Type) string {
	switch {
	case t.Kind() == reflect.Pointer:
		return jsonKind(t.Elem())
	case t.Kind() == reflect.String || reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return "a string"
	case t.Kind() == reflect.Bool:
		return "true or false"
	case t.Kind() == reflect.Slice:
		return "a list"
	case t.Kind() == reflect.Struct || t.Kind() == reflect.Map:
		return "an object"
	}
	return "a whole number of at most 15 digits"
}
