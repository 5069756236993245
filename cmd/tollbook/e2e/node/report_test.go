package node_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/nodes"
)

func TestANodeThatAnswersAProxyReportsWhatItCannotServe(t *testing.T) {
	p := newPlane(t)
	const config = "anonymous: {plan: p}\nplans: {p: {billable: 2xx}}\n"
	p.apply(config)
	n := p.open(t.TempDir())
	p.awaitReport("no problem", func(r nodes.Node) bool { return !r.ForwardAuth && r.Problem == "" })
	n.ForwardAuth()
	p.apply(config + "shadow_for: 1m") // a new snapshot is reported at once
	p.awaitReport("the cause", func(r nodes.Node) bool {
		return r.ForwardAuth && strings.Contains(r.Problem, `plan "p" bills by status`)
	})
	p.apply("anonymous: {plan: p}\nplans: {p: {}}")
	p.awaitReport("that it is mended", func(r nodes.Node) bool { return r.ForwardAuth && r.Problem == "" })
}
