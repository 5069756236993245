package portal

// The list of rules, and one rule's page.

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

const (
	// recordsWait is how long a rule's page waits for the warehouse. A rule may have to be changed just when that is down.
	recordsWait = 2 * time.Second
	// longRecordsWait is for a visitor who has asked to wait longer.
	longRecordsWait = time.Minute
)

func rulesPage(p *page) (err error) {
	data := struct {
		*page
		api.Page[api.RuleView]
		Enforcement api.Enforcement
		Services    []string
	}{page: p}
	query := params{"service": p.Param("service"), "search": p.Param("search"), "deleted": p.Param("deleted"), "after": p.Param("after"), "limit": pageRows}
	if data.Page, err = get[api.Page[api.RuleView]](p, "/rules", query); err != nil {
		return err
	}
	if data.Enforcement, err = get[api.Enforcement](p, "/enforcement", nil); err != nil {
		return err
	}
	services, err := ownServices(p)
	if err != nil {
		return err
	}
	data.Services = slices.Sorted(maps.Keys(services))
	return render(p, "rules", "Rules", data)
}

// ownServices returns the services whose rules the visitor may change, by name.
func ownServices(p *page) (map[string]rules.Service, error) {
	services := map[string]rules.Service{}
	for after := ""; ; {
		found, err := get[api.Page[api.ServiceView]](p, "/services", params{"after": after, "limit": "1000"})
		for _, s := range found.Items {
			services[s.ID] = s.Service
		}
		if after = found.Next; err != nil || after == "" {
			if _, listed := services[rules.DefaultName]; !listed && slices.Contains(p.Who.Services, rules.DefaultName) {
				services[rules.DefaultName] = rules.Service{} // it is built in, and so not stored
			}
			return services, err
		}
	}
}

// MayOpenRuleOf reports whether the visitor may see the rules of a service. "" stands for the rules of no single service.
func (p *page) MayOpenRuleOf(service string) bool {
	return p.Who.Role == tokens.RoleAdmin || slices.Contains(p.Who.Services, service)
}

func rulePath(id string) string { return client.Path("/rules/%s", id) }

// readRule returns a rule as it is or, if it is deleted, as it last was.
func readRule(p *page, id string) (api.RuleView, error) {
	return get[api.RuleView](p, rulePath(id), params{"deleted": "true"})
}

func rulePage(p *page) (err error) {
	data := struct {
		*page
		Rule     api.RuleView
		Facts    facts
		Versions []ruleVersion
		Next     string
		// Done is what the visitor has just done, unless the rule has changed again since.
		Done string
		// LastBeforeDeletion is the version that a deleted rule would usually be brought back to.
		LastBeforeDeletion uint64
		// Early says that the rule cannot be promoted yet.
		Early bool
		// Impact and Refusals are nil if they could not be read.
		Impact   *api.ImpactReport
		Refusals *api.RefusalReport
		// ShowsRefusals says that some version of the rule is, or may be, in force.
		ShowsRefusals bool
	}{page: p}
	// The rule is read before its impact, so that the version that a promotion names is never newer than what was shown.
	if data.Rule, err = readRule(p, p.Param("id")); err != nil {
		return err
	}
	rule, effect := data.Rule, data.Rule.Effect
	data.Facts, data.Early = ruleFacts(rule.Rule), effect.PromotableAt.After(p.now)
	data.LastBeforeDeletion = rule.Version - 1
	if p.Param("version") == strconv.FormatUint(rule.Version, 10) {
		data.Done = p.Param("done")
	}

	wait := recordsWait
	if p.Param("wait") != "" {
		wait = longRecordsWait
	}
	ctx, stop := context.WithTimeout(p.ctx, wait)
	defer stop()
	var impact func() *api.ImpactReport
	var refusals func() *api.RefusalReport
	if !effect.Deleted {
		impact = startReading[api.ImpactReport](ctx, p, rulePath(rule.RuleID)+"/impact")
	}
	if data.ShowsRefusals = effect.Refuses != api.RefusesNone || !effect.Deleted && rule.Mode == rules.Enforce; data.ShowsRefusals {
		refusals = startReading[api.RefusalReport](ctx, p, rulePath(rule.RuleID)+"/refusals")
	}
	if data.Versions, data.Next, err = ruleVersions(p, rule.RuleID); err != nil {
		return err
	}
	if impact != nil {
		data.Impact = impact()
	}
	if refusals != nil {
		data.Refusals = refusals()
	}
	return render(p, "rule", "Rule "+rule.RuleID, data)
}

// startReading asks for a report in the background. The function that it returns waits for it until ctx ends, and gives nil if there is none.
func startReading[T any](ctx context.Context, p *page, path string) func() *T {
	answer := make(chan *T, 1)
	go func() {
		if report, err := client.Get[T](ctx, p.site.client, path, params{"limit": pageRows}); err == nil {
			answer <- &report
		}
		close(answer) // the API has logged a failure
	}()
	return func() *T {
		select {
		case report := <-answer:
			return report
		case <-ctx.Done():
		}
		select {
		case report := <-answer: // it came in time, while the page waited for another
			return report
		default:
			return nil
		}
	}
}
