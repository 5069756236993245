package cli

import (
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

func fleetCommand(conn *connector) *cobra.Command {
	return apiCommand(conn, &cobra.Command{
		Use:     "fleet",
		Example: `  tollbook fleet --server http://control:8081`,
		Short:   "Give one verdict on the installation, with its causes",
		Long: `Give one verdict on the installation, with its causes.

It is red, and the command fails, if verify would fail, a store is down, a node is gone or
reports a problem, a spool is full, or a gateway answers 503 or serves without recording.
It is amber for what only deserves a look, such as shedding.`,
		Args: cobra.NoArgs,
	}, get[api.FleetHealth]("/fleet", nil), fleetView)
}

func fleetView(health api.FleetHealth) view {
	v := view{rows: newTable("health", "cause", "detail", "advice")}
	for _, f := range health.Findings {
		v.rows.add(text(f.Health), text(f.Cause), text(f.Detail), text(f.Advice))
	}
	if health.Verdict == api.Red {
		v.failure = errors.New("the verdict is red")
	}
	v.text = func(p page) {
		p.line("%s: %s.", strings.ToUpper(string(health.Verdict)), health.Headline())
		for _, f := range health.Findings {
			p.line("\n%-5s  %s\n       %s", f.Health, printable(f.Detail), printable(f.Advice))
		}
		if health.Shedding != nil {
			shed := newTable("tenant", "shed")
			for _, t := range health.Shedding.Tenants {
				shed.add(text(t.Tenant), number(t.Shed))
			}
			p.section("Shed most in the last 5 minutes:", shed)
		}
	}
	return v
}
