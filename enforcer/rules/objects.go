package rules

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/url"
	"slices"
	"strings"

	fastjson "github.com/segmentio/encoding/json"
)

// Kind is what an [Object] holds.
type Kind string

// The kinds. Each refers only to kinds before it.
const (
	KindPlan        Kind = "plan"
	KindSettings    Kind = "settings"
	KindTenant      Kind = "tenant"
	KindApplication Kind = "application"
	KindCredential  Kind = "credential"
	KindService     Kind = "service"
	KindRule        Kind = "rule"
)

var kinds = []Kind{KindPlan, KindSettings, KindTenant, KindApplication, KindCredential, KindService, KindRule}

// Rank puts each kind after those that it refers to, and an unknown kind last.
func (k Kind) Rank() int {
	if i := slices.Index(kinds, k); i >= 0 {
		return i
	}
	return len(kinds)
}

// SettingsID is the ID of the only object of [KindSettings].
const SettingsID = "settings"

// Object is the unit that is stored, versioned and sent to nodes.
type Object struct {
	Kind Kind `json:"kind"`
	// ID is the object's name, or the [ChildID] of an application or a credential.
	ID string `json:"id"`
	// Body is the JSON of the kind's type, without its children. Nil deletes the object.
	Body json.RawMessage `json:"body,omitempty"`
}

// Decode returns an object's body as its kind's type, or the zero T if it has none. It validates nothing.
func Decode[T any](o Object) (value T, err error) {
	if o.Body == nil {
		return value, nil
	}
	if err := json.Unmarshal(o.Body, &value); err != nil {
		return value, fmt.Errorf("read %s %.80q: %w", o.Kind, o.ID, err)
	}
	return value, nil
}

// DecodeBoth is [Decode] for an object before and after a change.
func DecodeBoth[T any](before, after Object) (was, is T, err error) {
	if was, err = Decode[T](before); err == nil {
		is, err = Decode[T](after)
	}
	return was, is, err
}

// Scope returns a rule's scope, or the zero scope if its body cannot be read. It is
// called for every rule that is sent to a cluster, so it decodes nothing else.
func (o Object) Scope() RuleScope {
	var rule struct {
		Scope RuleScope `json:"scope"`
	}
	_ = fastjson.Unmarshal(o.Body, &rule) // compiling the rule reports a bad body
	return rule.Scope
}

// Service returns the one service that an object belongs to, or "" if it has none.
func (o Object) Service() string {
	switch o.Kind {
	case KindService:
		return o.ID
	case KindRule:
		if service := o.Scope().Service; NamesOne(service) {
			return service
		}
	}
	return ""
}

// ChildID returns the ID of an application (tenant, application) or of a
// credential (tenant, application, credential): the names, path-escaped and joined by slashes.
func ChildID(names ...string) string {
	escaped := make([]string, len(names))
	for i, name := range names {
		escaped[i] = url.PathEscape(name)
	}
	return strings.Join(escaped, "/")
}

// names returns the names of the object's parents and its own, or nil if the
// kind is unknown or the ID is not of its form.
func (o Object) names() []string {
	depth := 2
	switch o.Kind {
	case KindPlan, KindTenant, KindService, KindRule:
		return []string{o.ID}
	case KindSettings:
		if o.ID != SettingsID {
			return nil
		}
		return []string{o.ID}
	case KindApplication:
	case KindCredential:
		depth = 3
	default:
		return nil
	}
	names := strings.Split(o.ID, "/")
	for i := range names {
		names[i], _ = url.PathUnescape(names[i]) // a failure shows in the comparison below
	}
	if len(names) != depth || ChildID(names...) != o.ID {
		return nil
	}
	return names
}

// pathOf returns where in a [Config] the object with these names is.
func pathOf(kind Kind, names ...string) []string {
	switch kind {
	case KindSettings:
		return nil
	case KindApplication:
		return []string{"tenants", names[0], "applications", names[1]}
	case KindCredential:
		return []string{"tenants", names[0], "applications", names[1], "credentials", names[2]}
	default:
		return []string{string(kind) + "s", names[0]}
	}
}

// Objects splits the configuration into objects, ordered by kind and ID. Equal
// values give equal bodies, so that bytes tell whether an object has changed.
func (c *Config) Objects() []Object {
	objects := []Object{object(KindSettings, SettingsID, c.Settings)}
	for name, plan := range c.Plans {
		objects = append(objects, object(KindPlan, name, plan))
	}
	for name, tenant := range c.Tenants {
		for appName, app := range tenant.Applications {
			objects = append(objects, object(KindApplication, ChildID(name, appName), Application{}))
			for credName, cred := range app.Credentials {
				cred.KeySHA256 = strings.ToLower(cred.KeySHA256)
				objects = append(objects, object(KindCredential, ChildID(name, appName, credName), cred))
			}
		}
		tenant.Applications = nil
		objects = append(objects, object(KindTenant, name, tenant))
	}
	for name, service := range c.Services {
		objects = append(objects, object(KindService, name, service))
	}
	for id, rule := range c.Rules {
		rule.Mode = cmp.Or(rule.Mode, Shadow)
		objects = append(objects, object(KindRule, id, rule))
	}
	slices.SortFunc(objects, compareObjects)
	return objects
}

func compareObjects(a, b Object) int {
	if a.Kind != b.Kind {
		return a.Kind.Rank() - b.Kind.Rank()
	}
	return strings.Compare(a.ID, b.ID)
}

func object[T any](kind Kind, id string, value T) Object {
	body, _ := json.Marshal(value) // no type of this package can fail
	return Object{Kind: kind, ID: id, Body: body}
}
