package portal

// A rule in words, and what each version changed.

import (
	"cmp"
	"fmt"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/human"
)

// ruleFacts is every field of a rule but its mode, always with the same labels.
func ruleFacts(r rules.Rule) facts {
	inOutage := "Admits requests"
	if r.FailMode == rules.FailStatic {
		inOutage = "Each gateway keeps its last share"
	}
	return facts{
		{"Limit", limitText(r.Limit)}, {"Applies to", strings.Join(scopeText(r.Scope), ", ")},
		{"Priority", human.Number(r.Priority)}, {"With no allocator", inOutage},
	}
}

func modeText(mode rules.Mode) string {
	if mode == rules.Enforce {
		return "enforced"
	}
	return "in shadow"
}

// ruleChanges lists the fields in which two versions differ.
func ruleChanges(was, is rules.Rule) (changes facts) {
	all := func(r rules.Rule) facts {
		return append(ruleFacts(r), fact{"Mode", modeText(r.Mode)}, fact{"Algorithm", cmp.Or(string(r.Algorithm), "by the limit")})
	}
	before := all(was)
	for i, f := range all(is) {
		if f != before[i] {
			changes = append(changes, fact{f.Label, before[i].Value + " → " + f.Value})
		}
	}
	return changes
}

// ruleVersion is a version of a rule, and how it differs from the one before.
type ruleVersion struct {
	api.Version[api.RuleView]
	// Number repeats the version's number, whose own field a template cannot tell from the embedded one.
	Number uint64
	// Did is a verb, such as "Promoted".
	Did     string
	Changes facts
}

// ruleVersions returns the page of a rule's versions that the URL asks for, newest first.
func ruleVersions(p *page, id string) (list []ruleVersion, next string, err error) {
	const shown = 20
	// One more is read, for the oldest that is shown to be compared with.
	found, err := get[api.VersionPage[api.RuleView]](p, rulePath(id)+"/versions", params{"limit": strconv.Itoa(shown + 1), "after": p.Param("after")})
	for i, v := range found.Versions {
		if i == shown {
			return list, fmt.Sprint(list[shown-1].Number), nil
		}
		// An owner is not given the versions from when the rule was another service's.
		follows := i+1 < len(found.Versions) && found.Versions[i+1].Version == v.Version-1
		entry := ruleVersion{Version: v, Number: v.Version}
		switch {
		case v.Body == nil:
			entry.Did = "Deleted"
		case follows && found.Versions[i+1].Body != nil:
			was, is := found.Versions[i+1].Body.Rule, v.Body.Rule
			if entry.Did, entry.Changes = "Changed", ruleChanges(was, is); len(entry.Changes) == 0 {
				entry.Did = "Saved unchanged"
			} else if was.Mode != rules.Enforce && is.Mode == rules.Enforce && len(entry.Changes) == 1 {
				entry.Did = "Promoted"
			}
		default:
			entry.Did, entry.Changes = "Moved to this service", append(ruleFacts(v.Body.Rule), fact{"Mode", modeText(v.Body.Mode)})
			if v.Version == 1 {
				entry.Did = "Created"
			} else if follows {
				entry.Did = "Brought back"
			}
		}
		list = append(list, entry)
	}
	return list, "", err
}

// readVersion returns a rule as it was at a version. It is nil if that was a deletion, or is not the visitor's to see.
func readVersion(p *page, id string, version uint64) (*rules.Rule, error) {
	found, err := get[api.VersionPage[api.RuleView]](p, rulePath(id)+"/versions", params{"limit": "1", "after": fmt.Sprint(version + 1)})
	if err != nil || len(found.Versions) == 0 || found.Versions[0].Version != version || found.Versions[0].Body == nil {
		return nil, err
	}
	return &found.Versions[0].Body.Rule, nil
}
