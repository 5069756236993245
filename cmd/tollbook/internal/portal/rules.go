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

func rulesPage(v *visit) error {
	found, err := get[api.Page[api.RuleView]](v, "/rules", params{"service": v.Param("service"), "after": v.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	enforcement, err := get[api.Enforcement](v, "/enforcement", nil)
	if err != nil {
		return err
	}
	return render(v, "rules", "Rules", struct {
		*visit
		api.Page[api.RuleView]
		Enforce bool
	}{v, found, enforcement.Enforce})
}

func rulePage(v *visit) (err error) {
	data := struct {
		*visit
		Rule   api.RuleView
		Impact api.ImpactReport
		api.VersionPage[api.RuleView]
	}{visit: v}
	// The rule is read before its impact, so that the version that a promotion names is never newer than what was shown.
	path := client.Path("/rules/%s", v.Param("id"))
	if data.Rule, err = get[api.RuleView](v, path, nil); err != nil {
		return err
	}
	if data.Impact, err = get[api.ImpactReport](v, path+"/impact", params{"limit": pageRows}); err != nil {
		return err
	}
	if data.VersionPage, err = get[api.VersionPage[api.RuleView]](v, path+"/versions", params{"limit": "20", "after": v.Param("after")}); err != nil {
		return err
	}
	return render(v, "rule", "Rule "+data.Rule.RuleID, data)
}

func promote(v *visit) error {
	id := v.r.PostFormValue("id")
	version, err := strconv.ParseUint(v.r.PostFormValue("version"), 10, 64)
	if err != nil {
		return trouble{http.StatusBadRequest, "The form does not say which version to promote."}
	}
	_, err = client.Call[api.Receipt](v.ctx, v.site.calls, client.Request{
		Method: http.MethodPost, Path: client.Path("/rules/%s/promote", id),
		Query: params{"reason": v.r.PostFormValue("reason")}, Header: map[string]string{"If-Match": api.ETag(version)},
	})
	if statusOf(err) == http.StatusPreconditionFailed {
		return trouble{http.StatusConflict, "The rule has changed since you read its impact, so it was not promoted."}
	} else if err != nil {
		return err
	}
	return v.redirect(v.To("rule", "id", id, "done", "promote"))
}

func rolloutsPage(v *visit) error {
	found, err := get[api.RolloutPage](v, "/rollouts", params{"state": "all", "after": v.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	return render(v, "rollouts", "Rollouts", struct {
		*visit
		api.RolloutPage
	}{v, found})
}

func steer(v *visit) error {
	verb := v.r.PostFormValue("verb")
	if !slices.Contains([]string{"pause", "resume", "rollback"}, verb) {
		return trouble{http.StatusBadRequest, "A rollout can be paused, resumed or rolled back."}
	}
	if _, err := client.Call[api.Steered](v.ctx, v.site.calls, client.Request{
		Method: http.MethodPost, Path: client.Path("/rollouts/%s/%s", v.r.PostFormValue("rollout"), verb), Query: params{"reason": v.r.PostFormValue("reason")},
	}); err != nil {
		return err
	}
	return v.redirect(v.To("rollouts", "done", verb))
}

func auditPage(v *visit) error {
	found, err := get[api.AuditPage](v, "/audit", params{"actor": v.Param("actor"), "id": v.Param("id"), "after": v.Param("after"), "limit": pageRows})
	if err != nil {
		return err
	}
	return render(v, "audit", "Audit trail", struct {
		*visit
		api.AuditPage
	}{v, found})
}

type sideLine struct {
	Text    string
	Differs bool
}

// side lays out one side of a change, and marks the lines that the other side lacks.
func side(own, other json.RawMessage) (lines []sideLine) {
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
