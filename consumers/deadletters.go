package consumers

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/twmb/franz-go/pkg/kgo"
)

// redriveAtOnce bounds a redrive's memory, since a message may be a megabyte.
const redriveAtOnce = 100

// DeadLetter is a message that could not be counted. The warehouse keeps its bytes.
type DeadLetter struct {
	ID        string `json:"id"`
	TimeUS    int64  `json:"time_us"` // when it was last tried
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"`
	Cause     string `json:"cause"`
	Size      uint64 `json:"size"`
	Excerpt   string `json:"excerpt"` // the first 200 bytes
}

type deadLetter struct {
	message     *kgo.Record
	cause       string
	quarantined *time.Time
	redriven    bool
}

func (d *deadLetter) id() string {
	sum := sha256.Sum256(slices.Concat([]byte(d.message.Topic), d.message.Value))
	return hex.EncodeToString(sum[:12])
}

func (b *Books) insertDeadLetters(ctx context.Context, rows []deadLetter) error {
	now := b.now().UnixMicro()
	return insert(ctx, b.warehouse, "dead_letters", slices.Chunk(rows, blockRows),
		scalar("id", (*deadLetter).id),
		label("topic", func(d *deadLetter) string { return d.message.Topic }),
		scalar("partition", func(d *deadLetter) int32 { return d.message.Partition }),
		scalar("offset", func(d *deadLetter) int64 { return d.message.Offset }),
		scalar("value", func(d *deadLetter) string { return string(d.message.Value) }),
		scalar("cause", func(d *deadLetter) string { return d.cause }),
		scalar("quarantined", func(d *deadLetter) *time.Time { return d.quarantined }),
		scalar("redriven", func(d *deadLetter) bool { return d.redriven }),
		scalar("updated_us", func(*deadLetter) int64 { return now }))
}

// DeadLetters lists up to limit dead letters whose ids come after the one given.
func (b *Books) DeadLetters(ctx context.Context, after string, limit int) ([]DeadLetter, error) {
	letters := []DeadLetter{}
	var q bindings
	err := b.ask(ctx, &q, `
		SELECT id, updated_us, topic, partition, offset, cause, length(value), substring(value, 1, 200) FROM dead_letters FINAL
		WHERE NOT redriven AND id > `+q.text(after)+` ORDER BY id LIMIT `+q.int(int64(limit)), func(row driver.Rows) error {
		var d DeadLetter
		err := row.Scan(&d.ID, &d.TimeUS, &d.Topic, &d.Partition, &d.Offset, &d.Cause, &d.Size, &d.Excerpt)
		d.Excerpt = strings.ToValidUTF8(d.Excerpt, "\uFFFD")
		letters = append(letters, d)
		return err
	})
	return letters, err
}

// Redrive decodes the dead letters again, as is worth doing after an upgrade,
// and stores those that now make sense. It returns how many did, and how many
// remain. Quarantined records stay where they are.
func (b *Books) Redrive(ctx context.Context) (redriven, remaining uint64, err error) {
	for after := ""; ; {
		var messages []*kgo.Record
		var q bindings
		err := b.ask(ctx, &q, `
			SELECT id, topic, partition, offset, value FROM dead_letters FINAL
			WHERE NOT redriven AND quarantined IS NULL AND id > `+q.text(after)+` ORDER BY id LIMIT `+q.int(redriveAtOnce), func(row driver.Rows) error {
			var m kgo.Record
			var value string
			err := row.Scan(&after, &m.Topic, &m.Partition, &m.Offset, &value)
			m.Value = []byte(value)
			messages = append(messages, &m)
			return err
		})
		if err != nil {
			return redriven, 0, err
		}
		if len(messages) == 0 {
			break
		}
		n, err := b.redrive(ctx, messages)
		if redriven += n; err != nil {
			return redriven, 0, err
		}
	}
	undecodable, quarantined, err := b.CountDeadLetters(ctx)
	return redriven, undecodable + quarantined, err
}

func (b *Books) redrive(ctx context.Context, messages []*kgo.Record) (uint64, error) {
	stillDead, err := b.finish(ctx, b.begin(ctx, messages))
	if err != nil {
		return 0, err
	}
	var done []deadLetter
	for _, m := range messages {
		if !slices.ContainsFunc(stillDead, func(d deadLetter) bool { return d.message == m }) {
			done = append(done, deadLetter{message: m, redriven: true})
		}
	}
	return uint64(len(done)), b.insertDeadLetters(ctx, done)
}

// CountDeadLetters returns how many messages cannot be decoded, and how many came for a frozen day.
func (b *Books) CountDeadLetters(ctx context.Context) (undecodable, quarantined uint64, err error) {
	return b.countDeadLetters(ctx, AllTime())
}

func (b *Books) countDeadLetters(ctx context.Context, r Range) (undecodable, quarantined uint64, err error) {
	var q bindings
	err = b.ask(ctx, &q, `
		SELECT countIf(quarter IS NULL), countIf(`+q.during(r)+`)
		FROM (SELECT quarantined AS quarter FROM dead_letters FINAL WHERE NOT redriven)`, func(row driver.Rows) error {
		return row.Scan(&undecodable, &quarantined)
	})
	return undecodable, quarantined, err
}
