package node

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

func TestAServiceLinksNoEngineAndNoServer(t *testing.T) {
	linked := strings.Fields(string(must(exec.Command("go", "list", "-deps", ".").Output())))
	if !slices.Contains(linked, "github.com/twmb/franz-go/pkg/kgo") {
		t.Fatalf("the list of packages lacks the Kafka client: %q", linked)
	}
	for _, pkg := range linked {
		for _, heavy := range []string{"clickhouse", "sqlite", "pgx", "grpc", "huma", "kfake", "goose", "aws-sdk", "stripe"} {
			if strings.Contains(strings.ToLower(pkg), heavy) {
				t.Errorf("enforcer/node links %s", pkg)
			}
		}
	}
}
