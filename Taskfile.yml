version: "3"

tasks:
  default:
    cmd: task --list
    silent: true

  build:
    desc: Build bin/tollbook
    cmd: go build -o bin/tollbook ./cmd/tollbook

  release:
    desc: Build the release archive in dist/, without cgo
    cmd: .ci/release

  test:
    desc: Run the tests; "task test -- -short" leaves out Apache Kafka and PostgreSQL
    cmd: go test {{.CLI_ARGS}} ./...

  lint:
    desc: Run golangci-lint on every module
    cmd: .ci/run lint

  bench:
    desc: Run the benchmarks, one package at a time
    cmds:
      - go test -p 1 -run '^$' -bench . -benchmem {{.CLI_ARGS}} ./...
      - go -C internal/bench test -p 1 -run '^$' -bench . -benchmem {{.CLI_ARGS}} ./...

  fuzz:
    desc: Run each fuzz target for TIME (10m)
    vars:
      TIME: '{{.TIME | default "10m"}}'
    cmd: |
      for package in $(go list ./...); do
        for target in $(go test -list '^Fuzz' "$package" | sed -n '/^Fuzz/p'); do
          go test -run '^$' -fuzz "^$target\$" -fuzztime {{.TIME}} -fuzzminimizetime 5x "$package" || exit
        done
      done

  chaos:
    desc: Run the crash suite with KILLS (200) kills and a 60 s outage
    vars:
      KILLS: '{{.KILLS | default "200"}}'
      SEED: '{{.SEED | default "1"}}'
    cmd: go test ./cmd/tollbook -v -count 1 -timeout 2h -run 'TestCrashes|TestOutage' -kills {{.KILLS}} -seed {{.SEED}} -outage 60s

  soak:
    desc: Hold 70% of the top rate for TIME (30m), and fail unless what it uses stays flat
    vars:
      TIME: '{{.TIME | default "30m"}}'
    cmd: go test ./cmd/tollbook -run '^$' -bench '^BenchmarkSoak$' -benchtime 1x -timeout 0 -soak {{.TIME}}
