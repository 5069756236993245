package main

import (
	"strings"
	"testing"
)

func TestRowsTakeMediansAndSayWhatWasNotRun(t *testing.T) {
	f, failed, err := read(strings.NewReader(`goos: linux
BenchmarkDecide-2   	 100	 300 ns/op	 0 allocs/op
BenchmarkDecide-2   	 100	 900 ns/op	 0 allocs/op
BenchmarkDecide-2   	 100	 350 ns/op	 0 allocs/op
BenchmarkPeerRate   	 100	 1000 ns/op
BenchmarkRedis/callers=1-2      	 100	 35000 ns/op
BenchmarkMiddleware/callers=1-2 	 100	 5000 ns/op
FAIL	system	1.0s
`))
	if err != nil || !failed {
		t.Fatalf("failed=%v, %v", failed, err)
	}
	for r, want := range map[row]string{
		{"Decide", "PeerRate", "ns/op", "≤ 0.4"}:                    "350 / 1000 ns/op\t0.35\t≤ 0.4\tmet",
		{"Decide", "", "allocs/op", "≤ 0"}:                          "\t0\t≤ 0\tmet",
		{"Redis/callers=1", "Middleware/callers=1", "ns/op", "≥ 8"}: "\t7\t≥ 8\tMISSED",
		{"Decide", "PeerLimiter", "ns/op", "≤ 1"}:                   "\tnot run",
	} {
		if got := r.describe(f); !strings.HasSuffix(got, want) {
			t.Errorf("got %q, want it to end in %q", got, want)
		}
	}
}
