package engines

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/schemas"
)

// Group is the consumer group that loads the warehouse.
const Group = "tollbook"

var topicNames = []string{schemas.AccessTopic, schemas.NotesTopic}

const (
	retention     = 7 * 24 * time.Hour
	safeRetention = 24 * time.Hour
	// maxBatchBytes is the largest batch that franz-go sends by default.
	maxBatchBytes = 1_000_012
)

// EnsureTopics creates tollbook's topics where they are missing, and checks those
// that exist without changing them. A setting that can cost a resend or a gap is
// a warning; compaction, which destroys records, is an error.
//
// Replicated reports that an acknowledged message is on at least two brokers.
func EnsureTopics(ctx context.Context, opts []kgo.Opt, embedded bool) (warnings []string, replicated bool, err error) {
	admin, err := connectAdmin(ctx, opts)
	if err != nil {
		return nil, false, err
	}
	defer admin.Close()
	replicated = true
	for _, name := range topicNames {
		t, err := ensureTopic(ctx, admin, name, embedded)
		if err != nil {
			return nil, false, fmt.Errorf("topic %s on Kafka: %w", name, err)
		}
		if err := t.fault(name); err != nil {
			return nil, false, err
		}
		replicated = replicated && t.replicated()
		if !embedded {
			for _, risk := range t.risks() {
				warnings = append(warnings, "topic "+name+" "+risk)
			}
		}
	}
	return warnings, replicated, nil
}

// TopicState is what [EnsureTopics] would find.
type TopicState struct {
	Name       string
	Missing    bool
	Partitions int32
	Risks      []string // each is the rest of a sentence about the topic
	Fault      error
}

// InspectTopics checks tollbook's topics, and creates none.
func InspectTopics(ctx context.Context, opts []kgo.Opt) (states []TopicState, err error) {
	admin, err := connectAdmin(ctx, opts)
	if err != nil {
		return nil, err
	}
	defer admin.Close()
	for _, name := range topicNames {
		switch t, _, err := findTopic(ctx, admin, name); {
		case errors.Is(err, kerr.UnknownTopicOrPartition):
			states = append(states, TopicState{Name: name, Missing: true})
		case err != nil:
			return nil, fmt.Errorf("topic %s: %w", name, err)
		default:
			states = append(states, TopicState{Name: name, Partitions: t.partitions, Risks: t.risks(), Fault: t.fault(name)})
		}
	}
	return states, nil
}

// topic is how a topic is set up.
type topic struct {
	partitions int32
	replicas   int               // of the partition that has the fewest
	config     map[string]string // nil if the user may not read it
}

// newTopic returns the settings of a new topic.
func newTopic(name string, brokers int, embedded bool) topic {
	t := topic{partitions: 1, replicas: min(brokers, 3)}
	t.config = map[string]string{
		"cleanup.policy": "delete",
		// One replica may be down, unless it is the only one.
		"min.insync.replicas": strconv.Itoa(max(1, t.replicas-1)),
		"retention.bytes":     "-1",
	}
	if embedded {
		// The broker trims what is committed, and frees whole segments.
		t.config["retention.ms"] = "-1"
		t.config["segment.bytes"] = strconv.Itoa(8 << 20)
		return t
	}
	t.config["retention.ms"] = strconv.FormatInt(retention.Milliseconds(), 10)
	t.config["unclean.leader.election.enable"] = "false"
	if t.partitions = 3; name == schemas.AccessTopic {
		t.partitions = 12
	}
	return t
}

func ensureTopic(ctx context.Context, admin *kadm.Client, name string, embedded bool) (topic, error) {
	// Looking first lets a user who may not create topics use existing ones.
	t, brokers, err := findTopic(ctx, admin, name)
	if brokers == 0 {
		return t, err
	}
	t = newTopic(name, brokers, embedded)
	config := map[string]*string{}
	for key, value := range t.config {
		config[key] = &value
	}
	// Another process may have just created the topic, with these same settings.
	if created, err := admin.CreateTopic(ctx, t.partitions, int16(t.replicas), config, name); err != nil && !errors.Is(err, kerr.TopicAlreadyExists) {
		if created.ErrMessage != "" { // the code alone does not say which setting the broker's policy forbids
			err = fmt.Errorf("%w The broker says: %s", err, created.ErrMessage)
		}
		return topic{}, fmt.Errorf("it is missing and cannot be created: %w", err)
	}
	return t, nil
}

// findTopic returns how a topic is set up. If it is missing, brokers is how many it can be created on, and otherwise 0.
func findTopic(ctx context.Context, admin *kadm.Client, name string) (t topic, brokers int, err error) {
	metadata, err := admin.Metadata(ctx, name)
	if err != nil {
		return t, 0, err
	}
	found := metadata.Topics[name]
	if errors.Is(found.Err, kerr.UnknownTopicOrPartition) {
		return t, len(metadata.Brokers), found.Err
	} else if found.Err != nil {
		return t, 0, found.Err
	}
	t = topic{partitions: int32(len(found.Partitions)), replicas: found.Partitions.NumReplicas()}
	for _, partition := range found.Partitions {
		t.replicas = min(t.replicas, len(partition.Replicas))
	}
	t.config, err = describeConfig(ctx, admin, name)
	return t, 0, err
}

func describeConfig(ctx context.Context, admin *kadm.Client, name string) (map[string]string, error) {
	described, err := admin.DescribeTopicConfigs(ctx, name)
	var resource kadm.ResourceConfig
	if err == nil {
		resource, err = described.On(name, func(r *kadm.ResourceConfig) error { return r.Err })
	}
	if errors.Is(err, kerr.TopicAuthorizationFailed) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	config := map[string]string{}
	for _, entry := range resource.Configs {
		config[entry.Key] = entry.MaybeValue()
	}
	return config, nil
}

// number returns a numeric setting, or -1, which to Kafka means no limit.
func (t topic) number(key string) int64 {
	n, err := strconv.ParseInt(t.config[key], 10, 64)
	if err != nil {
		return -1
	}
	return n
}

func (t topic) fault(name string) error {
	if strings.Contains(t.config["cleanup.policy"], "compact") {
		return fmt.Errorf("topic %s on Kafka is compacted, which would keep only the last message of each stream; set cleanup.policy=delete", name)
	}
	return nil
}

func (t topic) electsUnclean() bool { return t.config["unclean.leader.election.enable"] == "true" }

func (t topic) replicated() bool {
	return t.replicas >= 2 && t.number("min.insync.replicas") >= 2 && !t.electsUnclean()
}

// risks lists what is unsafe, each as the rest of a sentence about the topic.
func (t topic) risks() (risks []string) {
	if t.config == nil {
		return []string{"cannot be checked; allow DescribeConfigs on it, and make sure that it has cleanup.policy=delete"}
	}
	add := func(format string, args ...any) { risks = append(risks, fmt.Sprintf(format, args...)) }
	switch inSync := t.number("min.insync.replicas"); {
	case t.replicas < 2:
		add("has one replica, so only the spools protect records from the loss of a broker; use 3")
	case inSync < 2:
		add("has min.insync.replicas=%d, so one broker alone can acknowledge a record; set it to 2, with 3 replicas", inSync)
	case inSync >= int64(t.replicas):
		add("has min.insync.replicas=%d and %d replicas, so it takes no records while any of them is down; set it to 2, with 3 replicas", inSync, t.replicas)
	}
	if t.electsUnclean() {
		add("has unclean.leader.election.enable=true, which can drop acknowledged records; set it to false")
	}
	if ms := t.number("retention.ms"); ms >= 0 && ms < safeRetention.Milliseconds() {
		add("keeps records for only %s, so an outage of the consumers can outlast it; set retention.ms to %d or more",
			time.Duration(ms)*time.Millisecond, safeRetention.Milliseconds())
	}
	if bytes := t.number("retention.bytes"); bytes >= 0 {
		add("has retention.bytes=%d, so a burst can push out records before they are consumed; set it to -1", bytes)
	}
	if bytes := t.number("max.message.bytes"); bytes >= 0 && bytes < maxBatchBytes {
		add("has max.message.bytes=%d and will refuse full batches; set it to %d or more", bytes, maxBatchBytes)
	}
	return risks
}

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
	starts, startErr := admin.ListStartOffsets(ctx, topicNames...)
	ends, endErr := admin.ListEndOffsets(ctx, topicNames...)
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

// connectAdmin ties the client to ctx, since a call's own context does not end a handshake with a broker that hangs.
func connectAdmin(ctx context.Context, opts []kgo.Opt) (*kadm.Client, error) {
	admin, err := kadm.NewOptClient(append([]kgo.Opt{kgo.WithContext(ctx)}, opts...)...)
	if err != nil {
		return nil, fmt.Errorf("connect to Kafka: %w", err)
	}
	return admin, nil
}
