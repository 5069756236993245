package portal

import (
	"bytes"
	"encoding/json"
	"iter"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/internal/client"
)

func rulesPage(p *page) error {
	found, err := get[api.Page[api.RuleView]](p, "/rules", params{"service": p.Param("service"), "after": p.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	enforcement, err := get[api.Enforcement](p, "/enforcement", nil)
	if err != nil {
		return err
	}
	return render(p, "rules", "Rules", struct {
		*page
		api.Page[api.RuleView]
		Enforce bool
	}{p, found, enforcement.Enforce})
}

func rulePage(p *page) (err error) {
	data := struct {
		*page
		Rule   api.RuleView
		Impact api.ImpactReport
		api.VersionPage[api.RuleView]
	}{page: p}
	// The rule is read before its impact, so that the version that a promotion names is never newer than what was shown.
	path := client.Path("/rules/%s", p.Param("id"))
	if data.Rule, err = get[api.RuleView](p, path, nil); err != nil {
		return err
	}
	if data.Impact, err = get[api.ImpactReport](p, path+"/impact", params{"limit": pageRows}); err != nil {
		return err
	}
	if data.VersionPage, err = get[api.VersionPage[api.RuleView]](p, path+"/versions", params{"limit": "20", "after": p.Param("after")}); err != nil {
		return err
	}
	return render(p, "rule", "Rule "+data.Rule.RuleID, data)
}

func promote(p *page) error {
	id := p.form("id")
	version, err := strconv.ParseUint(p.form("version"), 10, 64)
	if err != nil {
		return pageError{http.StatusBadRequest, "The form does not say which version to promote."}
	}
	_, err = post[api.Receipt](p, client.Request{
		Path:  client.Path("/rules/%s/promote", id),
		Query: params{"reason": p.form("reason")}, Header: map[string]string{"If-Match": api.ETag(version)},
	})
	if statusOf(err) == http.StatusPreconditionFailed {
		return pageError{http.StatusConflict, "The rule has changed since you read its impact, so it was not promoted."}
	} else if err != nil {
		return err
	}
	return p.redirect(p.To("rule", "id", id, "done", "promote"))
}

func rolloutsPage(p *page) error {
	found, err := get[api.RolloutPage](p, "/rollouts", params{"state": "all", "after": p.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	return render(p, "rollouts", "Rollouts", struct {
		*page
		api.RolloutPage
	}{p, found})
}

func changeRollout(p *page) error {
	verb := p.form("verb")
	if !slices.Contains([]string{"pause", "resume", "rollback"}, verb) {
		return pageError{http.StatusBadRequest, "A rollout can be paused, resumed or rolled back."}
	}
	if _, err := post[api.Steered](p, client.Request{
		Path: client.Path("/rollouts/%s/%s", p.form("rollout"), verb), Query: params{"reason": p.form("reason")},
	}); err != nil {
		return err
	}
	return p.redirect(p.To("rollouts", "done", verb))
}

func auditPage(p *page) error {
	found, err := get[api.AuditPage](p, "/audit", params{"actor": p.Param("actor"), "id": p.Param("id"), "after": p.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	return render(p, "audit", "Audit trail", struct {
		*page
		api.AuditPage
	}{p, found})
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
