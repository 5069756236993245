package logs

import "testing"

func TestFiveHundredNodesAdmitOfTheRealLogWhatOneDoes(t *testing.T) {
	t.Parallel()
	const limits = `
anonymous: {plan: free}
plans: {free: {limits: {credential: {rate: 10, per: 1m}, tenant: {ceiling: 150, per: day}}}}
rules: {all: {scope: {}, limit: {rate: 60, per: 1m, burst: 40}, mode: ENFORCE}}`
	log, p := realLog(t), start(t)
	one := start(t).replay(limits, log).Verdicts
	result, err := p.Replay(t.Context(), files(log), p.apply(limits), 500, nil)
	must(t, err)
	fleet := p.totals()
	t.Logf("one node admitted %d, and 500 admitted %d", one.Allow, fleet.Allow)
	if ratio := float64(fleet.Allow) / float64(one.Allow); ratio < 0.98 || ratio > 1.02 || one.Deny < 1000 || fleet.Allow != result.Verdicts.Allow {
		t.Errorf("one node gave %+v, and 500 gave %+v", one, fleet)
	}
}
