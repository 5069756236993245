# The demo's orders API. A credential is a key for live traffic, or a network for the log.
shadow_for: 30s
plans:
  free:
    tier: free
    limits:
      credential: {rate: 5, per: 1s, burst: 10}
      tenant: {name: daily, ceiling: 20000, per: day}
  team:
    tier: paid
    limits:
      credential: {rate: 50, per: 1s, burst: 100}
      tenant: {name: monthly, ceiling: 1000000, per: month}
    price:
      currency: USD
      base: "49.00"
      charges:
        - name: API calls
          model: graduated
          tiers: [{up_to: 500, unit: "0"}, {unit: "0.004"}]
        - {name: Exports, meter: requests, api: POST /v1/exports, unit: "0.05", included: 10}
  enterprise:
    tier: enterprise
    limits:
      tenant: {rate: 1000, per: 1s}
    price:
      currency: EUR
      base: "900.00"
      charges:
        - {name: API calls, unit: "0.002"}
tenants:
{{- range .Tenants}}
  {{.ID}}:
    name: {{.Name}}
    plan: {{.Plan}}
    timezone: {{.Zone}}
    starts: {{$.Starts}}
    applications:
      web:
        credentials:
          web-1: {key_sha256: "{{.KeySHA256}}"}
          office: {cidr: {{.Address}}}
{{- end}}
services:
  orders:
    capacity: {rate: 40, per: 1s}
    routes:
      - {api: GET /v1/orders}
      - {api: GET /v1/search}
      - {api: POST /v1/exports, cost: 5}
      - {api: /}
rules:
  search-trial:
    scope: {service: orders, api: GET /v1/search, tenant: "*"}
    limit: {rate: 2, per: 1s, burst: 4}
    mode: SHADOW
