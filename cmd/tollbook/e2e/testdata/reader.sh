# shellcheck shell=bash
# guides_test.go puts this before a page's commands. It does the two things that a reader
# does by hand: opening a terminal for each server, and waiting long enough.
set -eo pipefail
servers=()

# `tollbook serve` goes to the background, and returns once it is ready.
tollbook() {
  [[ $1 == serve ]] || { command tollbook "$@"; return; }
  local log=$OUTPUTS/server-${#servers[@]}
  : >"$log"
  "$(type -P tollbook)" "$@" >>"$log" 2>&1 &
  servers=("$!" "${servers[@]}")
  until grep -q msg=ready "$log"; do
    kill -0 "${servers[0]}" || { cat "$log"; return 1; }
    command sleep 0.1
  done
  grep msg=ready "$log"
}

# A page sleeps so that a change can reach the gateways. On a busy machine that takes longer,
# so this goes on until every gateway has the latest rules and can reach its allocators.
sleep() {
  command sleep "$@"
  local gateways admin
  gateways=$(cat "$OUTPUTS"/server-* | grep -c 'msg=ready.* gateway=')
  until [[ $(tollbook nodes) == *": $gateways live, 0 behind"* ]]; do command sleep 0.1; done
  for admin in $(sed -n 's/.*msg=ready.* admin=\([^ ]*\).*/\1/p' "$OUTPUTS"/server-*); do
    while [[ $(curl -s "$admin/metrics") =~ tollbook_lease_shards_down\ [1-9] ]]; do command sleep 0.1; done
  done
}

# The newest server stops first, so that a gateway can still deliver its records.
stop_servers() {
  local pid
  for pid in "${servers[@]}"; do
    kill "$pid" && wait "$pid" || failed=1
  done
  [[ -z $failed ]] || { tail -n 20 "$OUTPUTS"/server-*; exit 1; }
}
trap stop_servers EXIT
