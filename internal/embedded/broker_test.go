package embedded

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/schemas"
)

func startBroker(t *testing.T, dir string) (*Broker, *kgo.Client) {
	t.Helper()
	broker, err := StartBroker(dir)
	must(t, err)
	t.Cleanup(func() { must(t, broker.Close()) })
	client, err := kgo.NewClient(append(broker.ClientOptions(), kgo.ProducerBatchCompression(kgo.NoCompression()))...)
	must(t, err)
	t.Cleanup(client.Close)
	return broker, client
}

func produce(t *testing.T, client *kgo.Client, bytes int) (offset int64) {
	t.Helper()
	record, err := client.ProduceSync(t.Context(), &kgo.Record{Topic: schemas.AccessTopic, Value: make([]byte, bytes)}).First()
	must(t, err)
	return record.Offset
}

func TestBrokerStartsEmptyOnAPrivateSocket(t *testing.T) {
	for _, dir := range []string{t.TempDir(), filepath.Join(t.TempDir(), strings.Repeat("long", 40))} {
		write(t, dir, "broker/socket", "left by a killed process")
		for range 2 {
			broker, client := startBroker(t, dir)
			if offset := produce(t, client, 1); offset != 0 {
				t.Errorf("the first message has offset %d", offset)
			}
			info, err := os.Stat(filepath.Dir(broker.socket))
			if must(t, err); info.Mode().Perm() != 0o700 {
				t.Errorf("the socket's folder has mode %v", info.Mode())
			}
			if must(t, broker.Close()); exists(filepath.Dir(broker.socket)) {
				t.Error("the socket's folder is left behind")
			}
		}
	}
}

func TestBrokerFreesWhatIsCommittedAndNoMore(t *testing.T) {
	broker, client := startBroker(t, t.TempDir())
	for range 64 {
		produce(t, client, 512<<10)
	}
	admin := kadm.NewClient(client)
	var committed kadm.Offsets
	committed.AddOffset(schemas.AccessTopic, 0, 60, -1)
	must(t, admin.CommitAllOffsets(t.Context(), engines.Group, committed))
	eventually(t, "the topic starts at the committed offset", func() bool {
		starts, err := admin.ListStartOffsets(t.Context(), schemas.AccessTopic)
		must(t, err)
		return starts[schemas.AccessTopic][0].Offset == 60
	})
	var bytes int64
	must(t, filepath.Walk(broker.dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			bytes += info.Size()
		}
		return err
	}))
	if bytes > 12<<20 {
		t.Errorf("the broker still holds %d bytes of the 32 MiB written", bytes)
	}
}
