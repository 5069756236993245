# tollbook's config. `tollbook serve --config tollbook.yaml --upstream URL` applies it at each
# start, and `tollbook apply tollbook.yaml` applies it to a server that is running.

# A caller with no key is a tenant of its own, "ip:<address>", on this plan.
# Remove the line to answer such callers with 401.
anonymous: {plan: free}

# Behind a load balancer, list it here, or every caller will have its address.
# trusted_proxies: [10.0.0.0/8]

plans:
  free: # It has no price, so its tenants get no invoice.
    tier: free # Under overload, free is shed first, then paid, then enterprise.
    limits:
      credential: {rate: 60, per: 1m, burst: 5} # 5 requests at once, then one a second

  team:
    tier: paid
    limits: # A request must fit them all, and a refused one spends none.
      credential: {rate: 50, per: 1s, burst: 100}
      tenant: {name: monthly, ceiling: 1_000_000, per: month} # a hard count
    price:
      currency: USD
      base: "49.00" # due each month, even with no usage
      charges:
        - {name: API calls, unit: "0.0004", included: 100_000}

tenants:
  contoso: # Give it a key with: tollbook keys create --tenant contoso
    plan: team
    timezone: UTC # Its ceilings and invoices turn over at this zone's midnight.

services:
  api:
    # upstream: http://127.0.0.1:9000   # in place of --upstream
    # capacity: {concurrency: 200}      # above this, shedding starts
    routes: # Go's net/http patterns. Usage is counted by these, never by raw URL.
      - {api: GET /healthz, exempt: true} # no limit and no record
      - {api: POST /v1/exports, cost: 5} # limits count units; a request is 1 by default
      - {api: /} # everything else

# A rule limits some of the traffic, across plans. It starts in shadow, where it refuses
# nothing. See `tollbook rules impact ID`, and then `tollbook rules promote ID`.
# rules:
#   exports-per-tenant:
#     scope: {service: api, api: POST /v1/exports, tenant: "*"}
#     limit: {rate: 100, per: 1h}
