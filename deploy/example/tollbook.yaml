# Plans, prices, tenants and rules for a small orders API. Try them on three hours of
# made-up traffic, or in front of a server of your own:
#
#   tollbook replay deploy/example/access.log --config deploy/example/tollbook.yaml
#   tollbook serve --config deploy/example/tollbook.yaml --upstream http://127.0.0.1:9000

# A caller with no credential is its own tenant, "ip:<address>", on this plan.
# Leave this out to answer such callers with 401.
anonymous: {plan: free}

plans:
  free: # it has no price, so its tenants get no invoice
    tier: free
    limits:
      # A token bucket: 10 requests at once, then 2 a second.
      credential: {rate: 2, per: 1s, burst: 10}

  starter:
    tier: paid
    limits:
      credential: {rate: 5, per: 1s, burst: 20}
      # A ceiling is a hard count, which resets at the tenant's own midnight.
      tenant: {name: daily, ceiling: 300, per: day}
    price:
      currency: USD
      minimum: "10.00" # a quiet month is topped up to this
      charges:
        - {name: API calls, unit: "0.02", included: 100} # counts units, unless it names a meter

  team:
    tier: paid
    limits:
      # A request must pass every scope, and a refused one spends none of them.
      credential: {rate: 10, per: 1s, burst: 40}
      application: {rate: 120, per: 1m, burst: 60}
      tenant: {name: monthly, ceiling: 1000000, per: month}
    price:
      currency: USD
      base: "49.00" # due even with no usage
      charges:
        - name: API calls
          model: graduated # each unit costs its own tier's price
          tiers: [{up_to: 500, unit: "0"}, {up_to: 100000, unit: "0.004"}, {unit: "0.001"}]
        - {name: Exports, code: EXP, meter: requests, api: POST /v1/exports, unit: "0.25", included: 2}
        - {name: Egress, meter: bytes, model: package, size: 1000000, amount: "0.09"}

# A log holds no API keys, so these credentials are networks. For live traffic a
# credential can be a key instead: {key_sha256: <the key's SHA-256, in hex>}.
tenants:
  # At 10:00 UTC its sync job sends 110 requests in 3 seconds: refused by credential.
  contoso:
    plan: team
    timezone: Europe/Copenhagen
    override:
      application: {rate: 1200, per: 1m}
    applications:
      shop:
        credentials:
          shop-servers: {cidr: 192.0.2.0/26}
      sync:
        credentials:
          sync-job: {cidr: 192.0.2.64/26}

  # At 10:30 UTC both regions are busy. Each is within its own limit, but
  # together they are not: refused by application.
  fabrikam:
    plan: team
    applications:
      mobile:
        credentials:
          east: {cidr: 198.51.100.0/27}
          west: {cidr: 198.51.100.32/27}

  # Polls steadily until the day's ceiling is spent: refused by tenant.
  northwind:
    plan: starter
    timezone: America/New_York
    applications:
      dashboard:
        credentials:
          office: {cidr: 203.0.113.0/28}
          office-v6: {cidr: "2001:db8:7::/48"}

services:
  orders:
    routes: # net/http patterns
      - {api: GET /v1/orders}
      - {api: "GET /v1/orders/{id}"}
      - {api: POST /v1/orders, cost: 2} # limits count units
      - {api: GET /v1/search}
      - {api: POST /v1/exports, cost: 10}
      - {api: GET /healthz, exempt: true} # no limit and no record
      - {api: /} # everything else

# A replay runs each rule in the mode written. Under `serve`, a new rule stays
# in shadow until `tollbook rules promote`.
rules:
  # Five exports (50 units) an hour for each tenant. At 11:00 UTC fabrikam asks
  # for 14: refused by route.
  exports-per-tenant:
    scope: {service: orders, api: POST /v1/exports, tenant: "*"}
    limit: {rate: 50, per: 1h}
    mode: ENFORCE

  # A shadow rule refuses nothing. It marks the records that it would have refused.
  search-trial:
    scope: {service: orders, api: GET /v1/search, tenant: "*"}
    limit: {rate: 30, per: 1m, burst: 15}
    mode: SHADOW
