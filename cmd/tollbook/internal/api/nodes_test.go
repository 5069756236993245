package api

import (
	"slices"
	"testing"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
)

func TestShardWarnings(t *testing.T) {
	shards := make([]leaseserver.ShardState, allocator.Shards)
	for i := range shards {
		shards[i] = leaseserver.ShardState{Shard: allocator.ShardID(i), Owner: "a", Stats: allocator.Stats{AsksPerSecond: 200, Top: "t", TopAsksPerSecond: 150}}
	}
	shards[3].Stats = allocator.Stats{AsksPerSecond: 1000, Top: "contoso", TopAsksPerSecond: 800}
	shards[4].Stats = allocator.Stats{AsksPerSecond: 1000, Top: "one of many", TopAsksPerSecond: 10}
	shards[20].Owner = "b"
	ownerless, uneven := shardWarnings([]leaseserver.Member{{ID: "a", Alive: true}, {ID: "b"}}, shards)
	got := slices.Concat(uneven, ownerless)
	if want := []string{
		`uneven shard: "contoso" makes 800 of the 1000 asks a second to shard 3 of region "", where the mean is 300`,
		"1 shards of the ceilings have no live allocator",
	}; !slices.Equal(got, want) {
		t.Errorf("%q", got)
	}
}
