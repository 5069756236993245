package consumers

import (
	"bytes"
	"context"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sourcegraph/conc"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

// pipeline is a rig whose messages go through Kafka.
type pipeline struct {
	*rig
	kafka  []kgo.Opt
	client *kgo.Client
}

// onBothEngines is the contract suite: it runs a test on the embedded engines,
// and on Apache Kafka and PostgreSQL.
func onBothEngines(t *testing.T, test func(*testing.T, *pipeline)) {
	testengines.Each(t, func(t *testing.T, set testengines.Set) {
		client, err := kgo.NewClient(set.Kafka...)
		check(t, err)
		t.Cleanup(client.Close)
		test(t, &pipeline{newRig(t, set.ClickHouse, set.Control), set.Kafka, client})
	})
}

// member starts a consumer, and returns what stops it.
func (p *pipeline) member() (stop func()) {
	ctx, cancel := context.WithCancel(p.ctx)
	var running conc.WaitGroup
	running.Go(func() { p.Consume(ctx, p.kafka, func(context.Context) error { return nil }) })
	stop = func() {
		cancel()
		running.Wait()
	}
	p.t.Cleanup(stop)
	return stop
}

// send produces copies of messages, and waits until the group has committed everything.
func (p *pipeline) send(messages ...*kgo.Record) {
	p.t.Helper()
	var copies []*kgo.Record
	for _, m := range messages {
		copies = append(copies, &kgo.Record{Topic: m.Topic, Key: m.Key, Value: m.Value})
	}
	check(p.t, p.client.ProduceSync(p.ctx, copies...).FirstErr())
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); time.Sleep(50 * time.Millisecond) {
		committed, err := kadm.NewClient(p.client).FetchOffsets(p.ctx, group)
		if err == nil && !slices.ContainsFunc(copies, func(m *kgo.Record) bool {
			at, ok := committed.Lookup(m.Topic, m.Partition)
			return !ok || at.At <= m.Offset
		}) {
			return
		}
	}
	p.t.Fatal("the group never committed the messages")
}

func TestR3ConsumingEverythingAgainChangesNoTotal(t *testing.T) {
	onBothEngines(t, func(t *testing.T, p *pipeline) {
		p.sql(`SYSTEM STOP MERGES records`)
		messages := slices.Concat(p.hour("a").messages, p.hour("b").messages, p.hour("c").messages)
		stop := p.member()
		p.send(messages...)
		p.wantGaps(may)

		// A second member shares the partitions, then takes them all.
		p.member()
		for range 2 {
			p.send(messages...)
			p.wantRequests(180)
			p.wantGaps(may)
			p.wantRequests(180)
			stop()
		}
		var copies uint64
		if err := p.warehouse.QueryRow(p.ctx, `SELECT count() FROM records`).Scan(&copies); err != nil || copies < 3*180 {
			t.Errorf("the raw table has %d rows (%v), so deduplication was not tested", copies, err)
		}
	})
}

func TestR4IdenticalRequestsBothCount(t *testing.T) {
	onBothEngines(t, func(_ *testing.T, p *pipeline) {
		p.member()
		w := p.stream("a")
		w.add(may17)
		w.add(may17)
		w.seal(final)
		p.send(w.messages...)
		p.sql(`OPTIMIZE TABLE records FINAL`)
		p.wantGaps(may)
		p.wantRequests(2)
	})
}

func TestR6BadMessagesAreDeadLettersAndThePartitionMovesOn(t *testing.T) {
	onBothEngines(t, func(t *testing.T, p *pipeline) {
		p.member()
		w := p.hour("a")
		good := w.messages[0].Value
		causes := map[string][]byte{
			"not the expected JSON": []byte("hello"),
			"nested":                bytes.Repeat([]byte("["), 10_000),
			"bytes follow":          slices.Concat(good, []byte("x")),
			"-1":                    bytes.Replace(good, []byte(`"units":2`), []byte(`"units":-1`), 1),
			"more than 18 digits":   bytes.Replace(good, []byte(`"units":2`), []byte(`"units":21000000000000000000`), 1),
			"not UTF-8":             {0xff, 0},
		}
		var bad []*kgo.Record
		for _, value := range causes {
			bad = append(bad, &kgo.Record{Topic: schemas.AccessTopic, Key: []byte("a"), Value: value})
		}
		p.send(slices.Concat(bad, bad, w.messages)...)
		p.wantGaps(may)
		p.wantRequests(60)

		letters, err := p.DeadLetters(p.ctx, "", 100)
		if err != nil || len(letters) != len(causes) {
			t.Fatalf("dead letters: %+v, %v", letters, err)
		}
		for cause, value := range causes {
			if !slices.ContainsFunc(letters, func(d DeadLetter) bool { return strings.Contains(d.Cause, cause) && d.Size == uint64(len(value)) }) {
				t.Errorf("no dead letter for %q in %+v", cause, letters)
			}
		}
	})
}

func TestR11FourHundredDaysInOneBatch(t *testing.T) {
	onBothEngines(t, func(_ *testing.T, p *pipeline) {
		p.member()
		w := p.stream("a")
		for day := range 400 {
			w.add(may17.AddDate(0, 0, day))
		}
		w.seal(final)
		p.send(w.messages...)
		p.wantGaps(AllTime())
		p.wantRequests(400)
	})
}

func TestABatchThatOvertakesAFailingOneIsNotCommitted(t *testing.T) {
	broker, err := embedded.StartBroker(t.TempDir())
	check(t, err)
	t.Cleanup(func() { _ = broker.Close() })
	client, err := kgo.NewClient(broker.ClientOptions()...)
	check(t, err)
	t.Cleanup(client.Close)
	p := &pipeline{onSQLite(t), broker.ClientOptions(), client}
	w := p.stream("a")
	for i := range batchMessages + 100 {
		// More routes than a block has rows, and the empty one, test the dictionaries.
		w.add(may17, func(r *schemas.Record) { r.API = strings.TrimLeft(strconv.Itoa(i/2%3000), "0") })
	}
	w.seal(final)
	check(t, client.ProduceSync(p.ctx, w.messages...).FirstErr())

	p.sql(`ALTER TABLE records ADD CONSTRAINT refuse CHECK seq > 1`)
	p.member()
	testengines.Eventually(t, "the first batch fails", func() bool { return p.Status().Failing["consuming"] })
	if committed, _ := kadm.NewClient(client).FetchOffsets(p.ctx, group); len(committed) > 0 {
		t.Errorf("committed %v", committed)
	}
	p.sql(`ALTER TABLE records DROP CONSTRAINT refuse`)
	if proof, err := p.Prove(p.ctx, may, 2*time.Minute); err != nil || !proof.Complete || proof.Records != batchMessages+100 {
		t.Fatalf("%+v, %v", proof, err)
	}
}
