package leasewire

import (
	"bufio"
	"bytes"
	"errors"
	"io"
	"reflect"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

var (
	key  = allocator.Key{ID: rules.ID{Hi: 1<<63 | 3<<48, Lo: 2}, Period: 20260101}
	call = allocator.Call{Shard: 19, Fence: 1 << 50, Seq: 7, Snapshot: 812, Asks: []allocator.Ask{{
		Key: key, Limit: allocator.Limit{Kind: allocator.Ceiling, Size: 1e18, Rate: 1, PerUS: 2, ExpiresUS: 1 << 52},
		Subject: &allocator.Subject{
			Selector: schemas.Selector{Tenant: "t", Application: "æ", Credential: "c", Plan: "p", Service: "s", API: "GET /"},
			Policy:   "month", Meter: "tokens", Unlisted: true,
		},
		Born: 3, InFlight: 4e17, Granted: 30, Used: 20, Returned: 5, Waiting: 8, Need: 9, Want: 10, Demand: 11, Echo: -1, Met: 12, LateUS: 13, Usual: 14,
	}}, Loads: []allocator.Load{{Service: "s", Concurrency: 1, PerSecond: 2, Asked: [3]int64{3, 4, 5}, Served: 6, InFlight: 7}},
		Watch: allocator.WatchAsk{Version: 2, Nodes: 3, Rare: 4},
		Right: allocator.RightAsk{ID: 1 << 59, Version: 2, Heard: 4, Confirmed: 3, OwingUS: 5, ShelvedUS: 6, Stage: allocator.Stopping}}
	reply = allocator.Reply{
		Shard: 19, Fence: 1 << 50, Seq: 7, Levels: []allocator.Level{{Service: "s", Level: 1250}},
		Grants: []allocator.Grant{{Key: key, Granted: 1, Target: 2, Others: -3, Part: 4, BackoffUS: 5, Share: 6, Full: true, Pending: true, UpTo: 7}},
		Watchlist: allocator.Watchlist{
			Version: 2, SpendFirst: true, Partial: true, LeastSize: 3,
			Rates:    []allocator.WatchedRate{{ID: key.ID, Room: 4, Usual: 5, AskFirst: true}},
			Ceilings: []allocator.WatchedCeiling{{ID: key.ID, LeastSize: 6}},
		},
		Right: allocator.RightOffer{
			Version: 1, Fraction: 2, AgeUS: 3, After: 4, Through: 5, More: true, Withdrawals: []allocator.Withdrawal{{Key: key, Number: 5, UpTo: 6, ExpiresUS: 7}},
		},
	}
	notice = allocator.Notice{Fences: [allocator.Shards]uint64{0: 1, 31: 2}, Nodes: 500, Peers: []string{"http://a", "http://b"}}
)

func frames() []byte {
	c := NewConn(nil)
	c.Call(&call)
	c.Reply(&reply)
	c.Notify(&notice)
	return c.backlog
}

func readAll(data []byte, handlers Handlers) error {
	return read(bufio.NewReader(bytes.NewReader(data)), handlers, func(byte) {})
}

func TestEveryFieldArrivesAndAdditionsAreSkipped(t *testing.T) {
	longer := NewConn(nil)
	longer.send(kindCall, func(out *coder) { out.call(&call); out.string(new("a later release's field")) })
	longer.send(99, func(out *coder) { out.string(new("and its frame")) })
	var got []bool
	err := readAll(append(longer.backlog, frames()...), Handlers{
		Call:   func(m *allocator.Call) { got = append(got, reflect.DeepEqual(*m, call)) },
		Reply:  func(m *allocator.Reply) { got = append(got, reflect.DeepEqual(*m, reply)) },
		Notice: func(m *allocator.Notice) { got = append(got, reflect.DeepEqual(*m, notice)) },
	})
	if !errors.Is(err, io.EOF) || !reflect.DeepEqual(got, []bool{true, true, true, true}) {
		t.Errorf("the messages are equal: %v; then %v", got, err)
	}
}

func TestTheLargestCallFitsAFrame(t *testing.T) {
	name := strings.Repeat("x", schemas.MaxTextBytes)
	ask := call.Asks[0]
	ask.Subject = &allocator.Subject{
		Selector: schemas.Selector{Tenant: name, Application: name, Credential: name, Plan: name, Service: name, API: name}, Policy: name, Meter: name,
	}
	large := allocator.Call{}
	for range allocator.MaxAsks {
		large.Asks = append(large.Asks, ask)
	}
	c, asks := NewConn(nil), 0
	c.Call(&large)
	if err := readAll(c.backlog, Handlers{Call: func(m *allocator.Call) { asks = len(m.Asks) }}); asks != allocator.MaxAsks {
		t.Errorf("%d asks arrived: %v", asks, err)
	}
}

func TestAHugeFrameIsRefusedUnread(t *testing.T) {
	if err := readAll([]byte{0xff, 0xff, 0xff, 0xff}, Handlers{}); !errors.Is(err, errMalformed) {
		t.Error(err)
	}
}

// FuzzFrames gives whatever decodes to a shard and a node, which must take it without a panic.
func FuzzFrames(f *testing.F) {
	f.Add(frames())
	f.Add(append(frames(), frames()...))
	f.Fuzz(func(t *testing.T, data []byte) {
		node, nowUS := allocator.NewNode("n", 0), int64(1<<50)
		var shard *allocator.Shard
		err := readAll(data, Handlers{
			Call: func(m *allocator.Call) {
				if shard == nil {
					shard = allocator.NewShard(m.Shard, m.Fence, allocator.State{}, nowUS, func(string, *allocator.Reply) {})
				}
				shard.Serve("n", m, nowUS)
				shard.Saved(shard.Unsaved(), true, nowUS)
				nowUS += 2_000_000
				shard.Tick(nowUS)
			},
			Reply:  func(m *allocator.Reply) { node.SetOwner(m.Shard, m.Fence, 1, nowUS); node.Hear(m, nowUS) },
			Notice: func(*allocator.Notice) {},
		})
		if !errors.Is(err, io.EOF) && !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, errMalformed) {
			t.Error(err)
		}
	})
}
