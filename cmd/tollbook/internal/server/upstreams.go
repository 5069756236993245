package server

import (
	"slices"

	"github.com/tollbook/tollbook/enforcer/gateway"
)

// permittedSecrets returns the secrets that the proxy may read: those of --upstream-secrets, and those that the operator's own config file names.
func (o *Options) permittedSecrets() []string {
	secrets := o.UpstreamSecrets
	if secrets == nil {
		secrets = gateway.DefaultSecrets()
	}
	if o.Config != nil {
		secrets = append(slices.Clip(secrets), gateway.SecretsOf(o.Config.Services, o.Upstream)...)
	}
	return secrets
}

func upstreamMetrics(send sender, g *gateway.Gateway) {
	for _, u := range g.Upstreams() {
		of := labels{"service": u.Service, "upstream": u.URL, "protocol": u.Protocol}
		send(gauge, "upstream_up", "0 while the upstream is taken for dead.", bit(!u.Dead), of)
		send(counter, "upstream_failures_total", "Tries that got no whole response from the upstream.", float64(u.Failures), of)
	}
	lacking := 0.0
	for _, read := range g.UpstreamHeadersRead() {
		lacking += bit(!read)
	}
	send(gauge, "services_lacking_secrets", "Services whose upstream_headers cannot be read, and whose requests get 502.", lacking, nil)
}
