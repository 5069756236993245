package portal

import (
	"bytes"
	"encoding/json"
	"iter"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
)

// auditEntry is an entry and, for an edit to a rule, the fields that it changed.
type auditEntry struct {
	audit.Entry
	Changes facts
}

func auditPage(p *page) error {
	query := params{"after": p.Param("after"), "limit": pageRows}
	for _, name := range []string{"actor", "kind", "id"} {
		query[name] = strings.TrimSpace(p.Param(name))
	}
	found, err := get[api.AuditPage](p, "/audit", query)
	if err != nil {
		return err
	}
	entries := make([]auditEntry, len(found.Entries))
	for i, e := range found.Entries {
		entries[i].Entry = e
		var was, is rules.Rule
		if e.Kind == string(rules.KindRule) && json.Unmarshal(e.Before, &was) == nil && json.Unmarshal(e.After, &is) == nil {
			entries[i].Changes = ruleChanges(was, is)
		}
	}
	return render(p, "audit", "Audit trail", struct {
		*page
		Entries []auditEntry
		Next    string
	}{p, entries, found.Next})
}

type sideLine struct {
	Text    string
	Differs bool
}

// diffSide lays out one side of a change, and marks the lines that the other side lacks.
func diffSide(own, other json.RawMessage) (lines []sideLine) {
	indented := func(body json.RawMessage) iter.Seq[string] {
		var out bytes.Buffer
		_ = json.Indent(&out, body, "", "  ") // it fails only for a side that is absent, which has no lines
		return strings.Lines(out.String())
	}
	others := map[string]bool{}
	for line := range indented(other) {
		others[strings.TrimRight(line, ",\n")] = true
	}
	for line := range indented(own) {
		lines = append(lines, sideLine{line, len(others) > 0 && !others[strings.TrimRight(line, ",\n")]})
	}
	return lines
}
