#!/usr/bin/env bash
# unowed.sh BINARY writes unowed.tar.gz: a data directory whose April was closed with fees that nobody owed.
set -euo pipefail
binary=$(realpath "${1:?give the path of a released tollbook}")
here=$(dirname "$(realpath "$0")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

cat >tollbook.yaml <<'YAML'
plans:
  team: {price: {currency: USD, base: "30.00"}}
  tiered:
    price:
      - {currency: USD, charges: [&calls {name: Calls, model: graduated, tiers: [{up_to: 10, unit: "1"}, {unit: "0"}]}]}
      - {from: 2025-04-16, currency: USD, charges: [*calls, {name: Exports, api: POST /v1/exports, unit: "1"}]}
tenants:
  listed-later: {plan: team}
  plan-in-june: {plan: [{plan: team, from: 2025-06-01}]}
  plan-on-21st: {plan: [{plan: team, from: 2025-04-21}]}
  undercharged: {plan: tiered, applications: {web: {credentials: {office: {cidr: 192.0.2.1}}}}}
services:
  orders: {routes: [{api: POST /v1/exports}, {api: /}]}
YAML
for second in {10..19}; do
  echo "192.0.2.1 - - [20/Apr/2025:10:00:$second +0000] \"GET / HTTP/1.1\" 200 5"
done >april.log
TOLLBOOK_NODE=importer "$binary" import april.log --config tollbook.yaml --data data
"$binary" bill close --period 2025-04 --data data
rm -rf data/{admin.token,server.json,lock,broker,tmp} data/clickhouse/{config.xml,users.xml,start.sql,db/status}
echo '{}' >made.json
tar --owner=0 --group=0 --numeric-owner --sort=name -cf - data made.json | gzip -9n >"$here/unowed.tar.gz"
