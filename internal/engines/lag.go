package engines

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/schemas"
)

// ConsumerLag returns how many messages of each topic wait for the consumers. It
// asks only the brokers, so it also works when no consumer runs, or ever has.
func ConsumerLag(ctx context.Context, opts []kgo.Opt) (map[string]int64, error) {
	admin, err := connectAdmin(ctx, opts)
	if err != nil {
		return nil, err
	}
	defer admin.Close()
	// The commits are read first, so that none is past its partition's end.
	committed, err := admin.FetchOffsets(ctx, Group)
	if errors.Is(err, kerr.GroupIDNotFound) {
		err = nil
	}
	starts, startErr := admin.ListStartOffsets(ctx, schemas.AccessTopic, schemas.NotesTopic)
	ends, endErr := admin.ListEndOffsets(ctx, schemas.AccessTopic, schemas.NotesTopic)
	if err := cmp.Or(err, startErr, endErr, committed.Error(), starts.Error(), ends.Error()); err != nil {
		return nil, fmt.Errorf("read the offsets of group %s on Kafka: %w", Group, err)
	}
	lag := map[string]int64{}
	ends.Each(func(end kadm.ListedOffset) {
		start, _ := starts.Lookup(end.Topic, end.Partition)
		done, _ := committed.Lookup(end.Topic, end.Partition)
		lag[end.Topic] += max(end.Offset-max(start.Offset, done.At), 0)
	})
	return lag, nil
}

// connectAdmin ties the client to ctx, since a call's own does not cut short a handshake with a silent broker.
func connectAdmin(ctx context.Context, opts []kgo.Opt) (*kadm.Client, error) {
	admin, err := kadm.NewOptClient(append([]kgo.Opt{kgo.WithContext(ctx)}, opts...)...)
	if err != nil {
		return nil, fmt.Errorf("connect to Kafka: %w", err)
	}
	return admin, nil
}
