package portal

import (
	"fmt"
	"net/http"
	"slices"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/rollouts"
	"github.com/tollbook/tollbook/internal/client"
)

func rolloutsPage(p *page) (err error) {
	data := struct {
		*page
		api.RolloutPage
		// Steered is the rollout that the visitor has just steered, as it is now.
		Steered *rollouts.Rollout
		Enforce bool
	}{page: p}
	if data.RolloutPage, err = get[api.RolloutPage](p, "/rollouts", params{"state": "all", "after": p.Param("after"), "limit": pageRows}); err != nil {
		return err
	}
	if p.Param("done") != "" {
		data.Steered, _ = get[*rollouts.Rollout](p, client.Path("/rollouts/%s", p.Param("done")), nil) // without it, the page only lacks its notice
	}
	enforcement, err := get[api.Enforcement](p, "/enforcement", nil)
	if err != nil {
		return err
	}
	data.Enforce = enforcement.Enforce
	return render(p, "rollouts", "Rollouts", data)
}

func changeRollout(p *page) error {
	verb, path := p.form("verb"), client.Path("/rollouts/%s", p.form("rollout"))
	if !slices.Contains([]string{"pause", "resume", "rollback"}, verb) {
		return pageError{http.StatusBadRequest, "A rollout can be paused, resumed or rolled back."}
	}
	steered, err := post[api.Steered](p, client.Request{Path: path + "/" + verb, Query: params{"reason": p.field("reason")}})
	if verb == "rollback" && statusOf(err) == http.StatusConflict {
		if now, readErr := get[rollouts.Rollout](p, path, nil); readErr == nil && now.State == rollouts.Reverted { // from another tab
			steered.Rollout, err = now, nil
		}
	}
	if err != nil {
		return err
	}
	shadowed := ""
	if len(steered.Notices) > len(steered.Skipped.Notices()) {
		shadowed = "true"
	}
	return p.redirect(p.To("rollouts", "done", fmt.Sprint(steered.ID), "check", shadowed))
}
