# The config that the stores were made with. Each key is its tenant's name and "-key".
plans:
  team:
    tier: paid
    limits:
      credential: {rate: 100, per: 1s}
      tenant: {name: monthly, ceiling: 1000000, per: month}
    price:
      currency: USD
      base: "49.00"
      charges:
        - {name: API calls, model: graduated, tiers: [{up_to: 20, unit: "0"}, {unit: "0.04"}]}
        - {name: Exports, code: EXP, meter: requests, api: POST /v1/exports, unit: "0.25", included: 2}
        - {name: Egress, meter: bytes, model: package, size: 10000, amount: "0.09"}
  starter:
    tier: paid
    price:
      currency: EUR
      minimum: "10.00"
      charges: [{name: API calls, model: volume, tiers: [{up_to: 100, unit: "0.02"}, {unit: "0.01"}]}]
  capped:
    limits: {tenant: {name: monthly, ceiling: 10, per: month}}
  # A ceiling starts over each month. This bucket gains one request a year, so it stays spent.
  slow:
    limits: {tenant: {name: slow, rate: 1, per: 366d, burst: 9}}
  # April is worth 55.00. The release billed the flat fee and the package twice: 110.00.
  flat:
    price:
      - currency: USD
        charges:
          - &platform {name: Platform, model: graduated, tiers: [{flat: "50.00", unit: "0"}]}
          - &bundle {name: Bundle, model: package, size: 1000, amount: "5.00"}
          - {name: Exports, api: POST /v1/exports, unit: "0.50"}
      - from: 2025-04-16
        currency: USD
        charges: [*platform, *bundle, {name: Exports, api: POST /v1/exports, unit: "0.25"}]
  # April is worth 30.00. The release gave its first ten days a third of the allowance: 62.00.
  allowance:
    price:
      - currency: USD
        base: "30.00"
        charges: [&calls {name: API calls, unit: "0.08", included: 600}]
      - from: 2025-04-11
        currency: USD
        base: "30.00"
        charges: [*calls, {name: Exports, api: POST /v1/exports, unit: "0.25"}]

tenants:
  contoso:
    plan: team
    starts: 2025-03-01
    timezone: Europe/Copenhagen
    name: Contoso A/S
    external_id: cus_contoso
    applications: {web: {credentials: {office: {cidr: 192.0.2.1}, web-1: {key_sha256: e98cdc22b123dc33ead3d713c7831d69ec9c5d67470c1c32012f56a7d2f3e2d0}}}}
  fabrikam:
    plan: starter
    starts: 2025-03-01
    timezone: America/New_York
    external_id: cus_fabrikam
    applications: {web: {credentials: {office: {cidr: 192.0.2.2}}}}
  litware:
    plan: allowance
    starts: 2025-04-01
    external_id: cus_litware
    applications: {web: {credentials: {office: {cidr: 192.0.2.3}}}}
  tailspin:
    plan: flat
    starts: 2025-04-01
    external_id: cus_tailspin
    applications: {web: {credentials: {office: {cidr: 192.0.2.4}}}}
  northwind:
    plan: capped
    applications: {web: {credentials: {web-1: {key_sha256: ecd8c6fa995df0df0a17bf1491975fd130ef1ba899faeb8c9b7d64e7b10b821f}}}}
  wingtip:
    plan: slow
    applications: {web: {credentials: {web-1: {key_sha256: 1650e512fd1a4966d9965762da358b3b9bdf1523c962f749f1da887ba4f320b4}}}}

services:
  orders:
    routes:
      - {api: POST /v1/exports, cost: 100}
      - {api: /}

rules:
  trial:
    scope: {service: orders, tenant: "*"}
    limit: {rate: 2, per: 1h}
    mode: SHADOW
