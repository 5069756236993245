# The demo's orders API, which also sells a model's tokens, seats and storage. A credential is a key for live traffic, or a network for the log.
shadow_for: 30s
events:
  login: {dimensions: {user: {json: user}}}
  storage: {meters: {gigabytes: {json: gigabytes}}}
  summary: {meters: {input_tokens: {json: in}, output_tokens: {json: out}}, dimensions: {model: {json: model}}}
plans:
  free:
    tier: free
    limits:
      credential: {rate: 5, per: 1s, burst: 10}
      tenant: {name: daily, ceiling: 20000, per: day}
  team:
    tier: paid
    own_keys: 5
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
        - {name: Input tokens, meter: input_tokens, unit: "0.000003"}
        - {name: Large model's output, meter: output_tokens, where: {model: "large-*"}, unit: "0.00006"}
        - {name: Small model's output, meter: output_tokens, where: {model: "small-*"}, unit: "0.000015"}
        - {name: Seats, aggregate: unique, of: user, unit: "4.00", included: 5}
        - {name: Peak storage, meter: gigabytes, aggregate: max, unit: "0.10"}
  enterprise:
    tier: enterprise
    limits:
      tenant: {rate: 1000, per: 1s}
    price:
      currency: EUR
      base: "900.00"
      charges:
        - {name: API calls, unit: "0.002"}
        - {name: Input tokens, meter: input_tokens, by: model, unit: "0.000002"}
        - {name: Output tokens, meter: output_tokens, by: model, unit: "0.00002"}
        - {name: Seats, aggregate: unique, of: user, unit: "3.00"}
        - {name: Storage at month's end, meter: gigabytes, aggregate: latest, unit: "0.08"}
  pay-first:
    tier: paid
    prepaid: true
    price:
      currency: USD
      charges:
        - {name: Input tokens, meter: input_tokens, unit: "0.000003"}
        - {name: Output tokens, meter: output_tokens, unit: "0.0002"}
tenants:
  {{.Prepaid.ID}}:
    name: {{.Prepaid.Name}}
    plan: pay-first
    starts: {{.ThisMonth}}
    applications: {app: {credentials: {app-1: {key_sha256: "{{.Prepaid.KeySHA256}}"}}}}
{{- range .Tenants}}
  {{.ID}}:
    name: {{.Name}}
    plan: {{.Plan}}
    timezone: {{.Zone}}
    starts: {{$.LastMonth}}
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
      - {api: POST /v1/chat/completions, usage: openai, max_output_tokens: 420}
      - {api: /}
rules:
  search-trial:
    scope: {service: orders, api: GET /v1/search, tenant: "*"}
    limit: {rate: 2, per: 1s, burst: 4}
    mode: SHADOW
