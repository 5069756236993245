package rules

import (
	"cmp"
	"slices"
	"time"

	"github.com/tollbook/tollbook/internal/strictjson"
)

const (
	maxWaves       = 16
	maxWaveRegions = 100

	defaultRolloutFor  = Duration(30 * time.Minute)
	defaultJumpPercent = 5
)

// Rollout makes a change to a rule reach the regions in waves.
type Rollout struct {
	// Waves lists regions in the order that they get a change.
	Waves []strictjson.List[string] `json:"waves"`
	// Duration is the time from the first wave to the last. Nil means 30 minutes.
	Duration *Duration `json:"duration,omitempty"`
	// RefusalJumpPercent is how many more of every 100 requests in its scope a
	// rule may refuse before its rollout halts. Nil means 5.
	RefusalJumpPercent *int64 `json:"refusal_jump_percent,omitempty"`
}

// WaveOf returns a region's wave, from 1. A region that is in none goes with the last.
func (r *Rollout) WaveOf(region string) int {
	for i, regions := range r.Waves {
		if slices.Contains(regions, region) {
			return i + 1
		}
	}
	return len(r.Waves)
}

// Interval returns the time from one wave to the next.
func (r *Rollout) Interval() time.Duration {
	return time.Duration(*cmp.Or(r.Duration, new(defaultRolloutFor))) / time.Duration(len(r.Waves)-1)
}

// JumpPercent returns RefusalJumpPercent, or its default.
func (r *Rollout) JumpPercent() int64 {
	return *cmp.Or(r.RefusalJumpPercent, new(int64(defaultJumpPercent)))
}

func (r *Rollout) check(p place) {
	if d := r.Duration; d != nil && (*d < Duration(time.Second) || *d > Duration(7*day)) {
		p.at("duration").failf("a rollout takes from 1s to 7d, not %v; for changes to go everywhere at once, remove rollout", *d)
	}
	if percent := r.JumpPercent(); percent < 1 || percent > 100 {
		p.at("refusal_jump_percent").failf("%d is out of range; use 1 to 100, where 100 never halts a rollout", percent)
	}
	if len(r.Waves) < 2 || len(r.Waves) > maxWaves {
		p.at("waves").failf("a rollout takes 2 to %d waves, not %d; write them as in [eu-north, [eu-west, us-east]]", maxWaves, len(r.Waves))
		return
	}
	waves := map[string]int{}
	for i, regions := range r.Waves {
		at := p.at("waves").index(i)
		if len(regions) == 0 || len(regions) > maxWaveRegions {
			at.failf("a wave takes 1 to %d regions, not %d", maxWaveRegions, len(regions))
			continue
		}
		for j, region := range regions {
			switch {
			case region == Each:
				at.index(j).failf("a wave names its regions; those that no wave names go with the last")
			case waves[region] > 0:
				at.index(j).failf("region %.60q is in wave %d already; list it once", region, waves[region])
			default:
				at.index(j).name(region)
				waves[region] = i + 1
			}
		}
	}
}

// Outlived takes the ids and scopes of earlier versions of rules, which some regions still
// run, and returns the indexes of those that would no longer compile in s. The others can
// replace their rules' present versions in any combination, and the snapshot stays valid.
func (s *Snapshot) Outlived(ids []string, scopes []RuleScope) (indexes []int) {
	groups := map[ID][]string{} // the rules that may be in each
	for i, scope := range scopes {
		group := newRule(ids[i], &Rule{Scope: scope, Limit: Limit{Concurrency: 1}}).group
		names, listed := groups[group]
		if present := s.groups.get(group); !listed && present != nil {
			for _, r := range *present {
				names = append(names, r.Name)
			}
		}
		joins := !slices.Contains(names, ids[i])
		switch {
		case NamesOne(scope.Service) && !s.defines(KindService, scope.Service),
			NamesOne(scope.API) && NamesOne(scope.Service) && !s.defines(kindRoute, scope.Service, scope.API),
			NamesOne(scope.API) && !s.defines(kindRoute, scope.API),
			NamesOne(scope.Plan) && !s.defines(KindPlan, scope.Plan),
			NamesOne(scope.Tenant) && !isAnonymous(scope.Tenant) && !s.defines(KindTenant, scope.Tenant),
			s.defines(kindLimit, ids[i]),
			joins && len(names) >= maxGroup:
			indexes = append(indexes, i)
		case joins:
			names = append(names, ids[i])
		}
		groups[group] = names
	}
	return indexes
}
