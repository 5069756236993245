#!/usr/bin/env bash
# make.sh BINARY writes this folder's stores and transcripts with a released tollbook. See README.md.
set -Eeuo pipefail
shopt -s inherit_errexit

binary=$(realpath "${1:?give the path of a released tollbook}")
here=$(dirname "$(realpath "$0")")
cache=${XDG_CACHE_HOME:-$HOME/.cache}/tollbook
postgres=$(printf '%s\n' /usr/lib/postgresql/*/bin | tail -1)
work=$(mktemp -d)
chmod 755 "$work" # PostgreSQL may run as another user
trap 'kill -KILL $(jobs -p) 2>/dev/null || true; wait 2>/dev/null; rm -rf "$work"' EXIT
trap 'tail -n 5 "$work"/*.log >&2' ERR
mkdir "$work"/{out,machine,fleet,logs}
export TOLLBOOK_ADMIN_TOKEN=admin-secret TOLLBOOK_NODE_TOKEN=node-secret TOLLBOOK_SPOOL_SIZE=1MiB

tollbook() { "$binary" "$@"; }
free_port() { python3 -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])'; }
pack() { tar --owner=0 --group=0 --numeric-owner --sort=name -cf - "${@:2}" | gzip -9n >"$work/out/$1"; }
stop() { kill "$@" && wait "$@"; }

# await COMMAND... repeats a command until it succeeds, for a minute at most.
await() {
  for _ in {1..300}; do
    "$@" &>/dev/null && return
    sleep 0.2
  done
  echo "never succeeded: $*" >&2
  return 1
}

# serve FLAG... starts a server, and sets $pid and $admin.
serve() {
  admin=http://127.0.0.1:$(free_port)
  "$binary" serve --admin "${admin#http://}" "$@" 2>>"$work/serve.log" &
  pid=$!
  await ready_or_gone
  kill -0 "$pid"
}

ready_or_gone() { curl -fs "$admin/readyz" || ! kill -0 "$pid"; }

# send COUNT KEY PATH makes requests through the gateway.
send() { for _ in $(seq "$1"); do curl -s -o /dev/null -w '%{http_code} ' -X POST -H "X-Api-Key: $2" "http://$gateway$3"; done; }

# requests COUNT CLIENT DAY METHOD PATH STATUS prints lines of an access log, a minute apart from 08:00.
requests() {
  for ((i = 0; i < $1; i++)); do
    printf '192.0.2.%s - - [%s/2025:%02d:%02d:00 +0000] "%s %s HTTP/1.1" %s %d\n' "$2" "$3" $((8 + i / 60)) $((i % 60)) "$4" "$5" "$6" $((500 + i))
  done
}

# usual DAY prints what contoso and fabrikam do in a day.
usual() {
  requests 30 1 "$1" GET /v1/orders 200
  requests 3 1 "$1" POST /v1/exports 201
  requests 2 1 "$1" GET /v1/orders 503
  requests 20 2 "$1" GET /v1/orders 200
  requests 2 2 "$1" GET /v1/orders 429
}

write_logs() {
  usual 10/Mar >march.log
  requests 5 1 20/Mar GET /v1/orders 200 >march-late.log
  {
    requests 600 3 02/Apr GET /v1/orders 200
    requests 4 4 03/Apr GET /v1/orders 200
    usual 10/Apr
    requests 4 4 20/Apr GET /v1/orders 200
  } >april.log
  requests 7 1 25/Apr GET /v1/orders 200 >april-late.log
  usual 10/May >may.log
  { cat may.log && requests 1 1 11/May GET /v1/orders 200; } >may-grown.log
  requests 1 1 10/Mar GET /v1/frozen 200 >frozen.log
}

march_is_dropped() { tollbook history --period 2025-03 --format json | jq -e '.records | length == 0'; }

# keep_books FLAG... starts a server with the control role, and takes it through two month ends.
keep_books() {
  serve "$@"
  export TOLLBOOK_SERVER=$admin
  cp -r "$work/logs" "$here/tollbook.yaml" .
  tollbook apply tollbook.yaml
  tollbook import logs/march.log
  tollbook bill close --period 2025-03
  tollbook import logs/march-late.log

  # Retention looks at each start. It is on for that one look, so that no later date freezes more.
  { cat tollbook.yaml && echo 'retention: {records_after_close: 1s}'; } | tollbook apply /dev/stdin
  stop "$pid"
  sleep 1
  serve "$@"
  TOLLBOOK_SERVER=$admin
  await march_is_dropped
  tollbook apply tollbook.yaml

  tollbook import logs/april.log
  tollbook bill close --period 2025-04
  tollbook bill credit --invoice INV-000003 --amount 5.00 --reason Outage --id TICKET-1
  tollbook import logs/april-late.log logs/may.log
  finance=$(tollbook tokens create --role finance --name finance)
  tenant=$(tollbook tokens create --role tenant --tenant contoso --name contoso)
  revoked_token=$(tollbook tokens create --role admin --name leaver)
  tollbook tokens revoke leaver
  revoked_key=$(tollbook keys create --tenant fabrikam --name old)
}

# change_keys issues one key and revokes another, and notes the secrets for the test.
change_keys() {
  key=$(tollbook keys create --tenant fabrikam --name new)
  tollbook keys revoke fabrikam/default/old
  jq -n '$ARGS.named + {made: (now | todate)}' --arg key "$key" --arg revoked_key "$revoked_key" --arg revoked_token "$revoked_token" >made.json
  sleep 2 # for the gateway to hear
}

# pin FILTER ARG... adds a command to $transcript, with the part of its JSON that the jq filter keeps.
pin() {
  echo "-- ${*:2} --"
  tollbook "${@:2}" | jq -c "$1"
} >>"$transcript"

pin_csv() {
  echo "-- $* --"
  tollbook "$@"
} >>"$transcript"

# pin_books pins all that only reads. Filters leave out what depends on the moment of asking.
pin_books() {
  pin '{complete, records, gaps, dead_letters, unclean}' verify --wait 2m --format json
  for month in 3 4 5; do
    pin . verify --from 2025-0$month-01 --to 2025-0$((month + 1))-01 --format json
  done
  pin_csv usage --by tenant,credential,api,status,day --format csv
  pin_csv usage --tenant contoso --by month --token "$tenant" --format csv
  pin '{records}' history --tenant wingtip --format json
  pin '{records}' history --tenant tailspin --limit 2 --format json
  pin '{records}' history --period 2025-03 --format json
  for period in 2025-03 2025-04; do
    pin . bill export --period $period --format json --token "$finance"
    pin . bill export --period $period --format stripe
    pin_csv bill export --period $period --format csv
    pin_csv bill export --period $period --format focus
  done
  pin 'del(.next)' bill explain INV-000001.2 --format json
  pin 'del(.next)' bill explain INV-000003.3 --format json
  pin '{verdict, totals, days, money, coverage: .coverage | {frozen}}' reconcile --period 2025-03 --format json
  pin '{totals, days, money}' reconcile --period 2025-04 --tenant contoso --format json
  pin '{totals, drift, coverage}' reconcile --from "$today" --to "$(date -u -d "$today + 1 day" +%F)" --tenant wingtip --format json
  pin 'del(.. | .propagation?)' tenants get contoso --format json
  pin 'del(.. | .propagation?)' rules get trial --format json
  pin_csv keys list --tenant fabrikam --format csv
  pin_csv tokens list --format csv
  pin '{entries}' audit --kind period --format json
  pin '{deliveries: [.deliveries[] | {id, type, state}]}' webhooks list --format json
  pin '{records, already_imported, complete}' import logs/march.log logs/april.log logs/april-late.log logs/may.log --format json
}

# pin_next_month pins the work that follows. What litware and tailspin owe next is left out: see README.md.
pin_next_month() {
  pin '{records, already_imported, complete}' import logs/may-grown.log --format json
  pin . bill credit --invoice INV-000003 --amount 5.00 --reason Outage --id TICKET-1 --format json
  pin '{number, amount}' bill credit --invoice INV-000003 --amount 1.00 --reason Goodwill --id TICKET-2 --format json
  pin '{invoices: [.invoices[] | {number, tenant} + if .tenant | IN("litware", "tailspin") then {} else
    {currency, total, lines: [.lines[] | {kind, name, quantity, amount, corrects}]} end]}' bill close --period 2025-05 --format json
  pin '{invoices: [.invoices[] | {number, total, digest}]}' bill export --period 2025-04 --format json
}

one_machine() {
  local flags=(--data data --node machine --listen "$gateway" --upstream "$upstream")
  keep_books "${flags[@]}" "${webhooks[@]}"
  change_keys
  send 4 northwind-key /v1/orders
  send 6 wingtip-key /v1/orders
  stop "$pid" # the spool is freed, so only the checkpoint knows what these spent

  serve "${flags[@]}"
  TOLLBOOK_SERVER=$admin
  send 3 contoso-key /v1/orders
  tollbook verify
  tollbook backup "$work/out/machine.backup"

  # With ClickHouse frozen, the spool has the only copy of what follows.
  local clickhouse
  clickhouse=$(pgrep -P "$pid")
  kill -STOP "$clickhouse"
  send 2 northwind-key /v1/orders
  send 2 wingtip-key /v1/orders
  sleep 2.5 # these are sealed, and the rest are not
  send 2 "$key" /v1/orders
  send 1 "$revoked_key" /v1/orders
  kill -KILL "$pid" "$clickhouse"
  wait "$pid" 2>/dev/null || true
  # Each start writes these anew, and they hold paths and ports.
  cp data/clickhouse/{config.xml,users.xml,start.sql} "$work"
  rm -f data/server.json data/clickhouse/{config.xml,users.xml,start.sql,db/status}
  pack machine.tar.gz data logs made.json

  serve "${flags[@]}"
  TOLLBOOK_SERVER=$admin transcript=$work/out/machine.txtar
  pin_books
  pin_next_month
  stop "$pid"

  rm -r data
  TOLLBOOK_SERVER='' tollbook restore "$work/out/machine.backup" --data data
  serve "${flags[@]}"
  TOLLBOOK_SERVER=$admin transcript=$work/out/backup.txtar
  pin_books
  stop "$pid"
}

start_postgres() {
  local port as=()
  port=$(free_port)
  mkdir "$work/postgres"
  if ((EUID == 0)); then
    chown 65534 "$work/postgres"
    as=(setpriv --reuid 65534 --regid 65534 --clear-groups)
  fi
  "${as[@]}" "$postgres/initdb" -D "$work/postgres" -U tollbook -A trust -E UTF8 --locale C --no-sync
  "${as[@]}" "$postgres/postgres" -D "$work/postgres" -h 127.0.0.1 -p "$port" -k '' 2>"$work/postgres.log" &
  export TOLLBOOK_POSTGRES="postgres://tollbook@127.0.0.1:$port/postgres?sslmode=disable"
  await psql "$TOLLBOOK_POSTGRES" -c 'SELECT 1'
}

start_kafka() {
  local controller java=(java -Xmx512m -XX:TieredStopAtLevel=1 -cp "$(printf '%s\n' "$cache"/kafka-*/jars | tail -1)/*")
  controller=127.0.0.1:$(free_port)
  export TOLLBOOK_KAFKA
  TOLLBOOK_KAFKA=127.0.0.1:$(free_port)
  cat >"$work/kafka.properties" <<END
node.id=1
process.roles=broker,controller
log.dirs=$work/kafka
controller.quorum.voters=1@$controller
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://$TOLLBOOK_KAFKA,CONTROLLER://$controller
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
group.initial.rebalance.delay.ms=0
END
  "${java[@]}" kafka.tools.StorageTool format --config "$work/kafka.properties" --cluster-id dG9sbGJvb2stZm9yLXRlcw &>"$work/kafka.log"
  "${java[@]}" kafka.Kafka "$work/kafka.properties" &>"$work/kafka.log" &
  await kcat -L -b "$TOLLBOOK_KAFKA"
}

# start_clickhouse runs the embedded engine as tollbook runs its child, but with a known password.
# The engine lives while its standard input and its descriptor 3 stay open.
start_clickhouse() {
  local port
  port=$(free_port)
  sed -i -E "s/(<password_sha256_hex>)[0-9a-f]+/\1$(printf secret | sha256sum | cut -d' ' -f1)/" "$work/users.xml"
  [[ -p $work/open ]] || mkfifo "$work/open"
  TOLLBOOK_CHILD_LIBCHDB=${TOLLBOOK_LIBCHDB:-$(printf '%s\n' "$cache"/libchdb-*.so | tail -1)} TZ=UTC env -C "$work" "$binary" clickhouse \
    --path="$PWD/clickhouse/db" --config-file=config.xml --listen_host=127.0.0.1 --tcp_port="$port" \
    --queries-file start.sql --queries-file /dev/stdin <>"$work/open" 3<>"$work/open" &>"$work/clickhouse.log" &
  clickhouse=$!
  export TOLLBOOK_CLICKHOUSE=clickhouse://tollbook:secret@127.0.0.1:$port/tollbook
  await bash -c ": >/dev/tcp/127.0.0.1/$port"
}

fleet() {
  local control consumer node clickhouse
  start_postgres
  start_kafka
  start_clickhouse
  serve --roles consumer
  consumer=$pid
  keep_books --roles control --data "$work/control" --node control "${webhooks[@]}"
  control=$pid
  serve --roles gateway --data gateway --node gateway --region eu --control "$TOLLBOOK_SERVER" --listen "$gateway" --upstream "$upstream"
  node=$pid
  change_keys # these reach the cache as deltas
  send 4 northwind-key /v1/orders
  send 6 wingtip-key /v1/orders
  tollbook verify

  # With no consumer, what follows is in the topics and not in the stores.
  stop "$consumer"
  send 5 wingtip-key /v1/orders
  send 2 "$key" /v1/orders
  send 1 "$revoked_key" /v1/orders
  stop "$node"
  stop "$control"
  kill -KILL "$clickhouse"
  wait "$clickhouse" 2>/dev/null || true
  for topic in tollbook.access.v1 tollbook.notes.v1; do
    kcat -C -b "$TOLLBOOK_KAFKA" -t $topic -e -q -J | jq -c '{topic, key, payload} + if .headers then error("a message has headers") else {} end'
  done >topics.jsonl
  "$postgres/pg_dump" --no-owner --no-privileges --column-inserts "$TOLLBOOK_POSTGRES" | grep -v '^\\\(un\)\?restrict \|^-- Dumped ' >postgres.sql
  # The list of allocators names a port that is no longer ours.
  rm -f gateway/node/allocators clickhouse/db/status
  pack fleet.tar.gz postgres.sql clickhouse topics.jsonl gateway logs made.json

  start_clickhouse
  serve --roles control,consumer --data "$work/control" --node control
  TOLLBOOK_SERVER=$admin transcript=$work/out/fleet.txtar
  pin_books
  pin_next_month
  stop "$pid"
}

today=$(date -u +%F)
gateway=127.0.0.1:$(free_port)
upstream=http://127.0.0.1:$(free_port)
echo "whsec_$(printf 'a secret that is only for this test' | base64)" >"$work/webhook-secret"
webhooks=(--webhook-url "$upstream/refuse" --webhook-secret-file "$work/webhook-secret")
python3 -c '
import http.server, sys
class Upstream(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(503 if self.path == "/refuse" else 200)
        self.send_header("Content-Length", "3")
        self.end_headers()
        self.wfile.write(b"ok\n")
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Upstream).serve_forever()' "${upstream##*:}" 2>/dev/null &

cd "$work/logs" && write_logs
cd "$work/machine" && one_machine
cd "$work/fleet" && fleet

cd "$work/out"
{ cat ./*.txtar && gzip -dc ./*.gz && tail -n +2 machine.backup | head -c -32 | zstd -dc; } >"$work/all"
if grep -aoF -e "$work" -e "$HOME/" "$work/all" || grep -aowF "$(hostname)" "$work/all"; then
  echo "the stores name this machine" >&2
  exit 1
fi
install -m 644 ./* "$here"
