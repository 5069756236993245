version: "3"

tasks:
  default:
    cmd: task --list
    silent: true

  build:
    desc: Build bin/tollbook
    cmd: go build -o bin/tollbook ./cmd/tollbook

  test:
    desc: Run the tests; "task test -- -short" leaves out Apache Kafka and PostgreSQL
    cmd: go test {{.CLI_ARGS}} ./...

  lint:
    desc: Run golangci-lint and go vet on every module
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
          go test -run '^$' -fuzz "^$target\$" -fuzztime {{.TIME}} "$package" || exit
        done
      done
