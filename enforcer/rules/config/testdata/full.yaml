shadow_for: 10m                  # how long a new rule must stay in SHADOW
trusted_proxies: [10.0.0.0/8]    # only these may set X-Forwarded-For or the tenant header
identity: {tenant_header: X-Tenant, default_plan: free}   # optional: the proxy in front has already authenticated
anonymous: {plan: free}          # a caller with no credential is tenant "ip:<address>" (IPv6 by /64); omit for 401
retention: {records_after_close: 120d}
plans:
  team:
    tier: paid                   # free | paid | enterprise
    limits:                      # each is optional, and takes one limit or a list of named ones
      credential:  {rate: 50, per: 1s, burst: 100}
      application: {rate: 1200, per: 1h}           # a token bucket; burst defaults to rate
      tenant:
        - {ceiling: 1000000, per: month}           # a hard count per calendar hour | day | month
        - {name: in-flight, concurrency: 100}
    price:                       # or a list, each with `from: 2026-03-01`
      currency: USD
      base: "49.00"              # due even with no usage
      minimum: "100.00"          # base counts toward it
      charges:                   # each prices all that it matches; `api` takes one route or a list
        - name: API calls
          api: GET /v1/users
          meter: units           # requests | units | bytes | a route's own meter
          model: graduated       # unit | graduated | volume | package
          tiers: [{up_to: 100000, unit: "0"}, {unit: "0.0004", flat: "0"}]
        - {name: Exports, code: EXP, meter: requests, api: POST /v1/exports, model: unit, unit: "0.05", included: 10}
        - {name: Tokens, meter: output_tokens, model: unit, unit: "0.000015"}
        - {name: Egress, meter: bytes, model: package, size: 1000000000, amount: "0.09"}
  free:
    tier: free
    limits: {credential: {rate: 5, per: 1s}}
tenants:
  contoso:
    plan: team                   # or a list: [{plan: free}, {plan: team, from: 2026-03-15}]
    timezone: Europe/Copenhagen  # default UTC; also `starts`, `ends`, `name`, `external_id`
    override: {credential: {rate: 200, per: 1s}}
    applications:
      web:
        credentials:
          web-1: {key_sha256: 9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08}
          office: {cidr: 198.18.7.0/24}
services:
  directory:                     # with several services, `hosts` tells them apart
    upstream: http://127.0.0.1:9000   # needed only to proxy
    capacity: {concurrency: 500} # or rate and per, or queue_delay; above it, shedding starts
    routes:                      # net/http patterns; "/" takes the rest
      - {api: GET /v1/users}
      - {api: POST /v1/exports, cost: 10, concurrency: 2}   # slots are per tenant
      - {api: POST /v1/chat, meters: {output_tokens: {header: X-Usage-Output}}}   # a response header or trailer
      - {api: GET /healthz, exempt: true}
      - {api: /}
rules:
  dir-users-contoso:
    scope: {service: directory, api: GET /v1/users, tenant: contoso}
    limit: {rate: 10000, per: 1s, burst: 10000}
    mode: ENFORCE                # born in SHADOW all the same, until `tollbook rules promote`
