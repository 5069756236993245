// Package leaseserver runs an allocator: it takes its part of the shards under fences
// in the control store, serves them to nodes, and keeps their escrow.
//
// An owner serves until it learns that it has been replaced, so an outage of the
// control store stops no rate limit. Ceilings stop once what was debited ahead is
// used. Two owners of one shard cannot exceed a ceiling, and can exceed a rate only
// for as long as some nodes cannot reach the later one.
package leaseserver

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"embed"
	"encoding/hex"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sourcegraph/conc"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/control/adjustments"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

//go:embed migrations/*.sql
var migrations embed.FS

// Options configure an allocator. URL and Authorize are required.
type Options struct {
	Name, Region string
	// URL is where nodes reach this process.
	URL string
	// StandIn serves only the regions that have no other allocator, and does nothing until a node connects.
	StandIn bool
	// Authorize reports whether a token is a node's. An error means that it cannot tell.
	Authorize func(ctx context.Context, token string) (bool, error)
	// Records lets ceilings be recounted, silent rights settled and a restored store rebuilt. If it is nil, what
	// dead processes held stays spent.
	Records Records
	// Adjustments is what the books say of ceilings on money. If it is nil, no balance has room.
	Adjustments *adjustments.Table
	Logger      *slog.Logger
}

// Server is an allocator. As an [http.Handler] it takes the connections of nodes.
type Server struct {
	// Recounting fails while the records or the store cannot be read for a recount.
	Recounting *loop.Task

	opts  Options
	store store
	saver *saver
	self  Member
	token string
	began time.Time
	// identity is the store's, as last read.
	identity atomic.Pointer[string]

	wanted   chan struct{} // closed once there is anything to serve
	want     func()
	changed  loop.Signal // raised when the nodes need a new notice
	stopped  context.Context
	sessions conc.WaitGroup
	stop     func()

	mu      sync.RWMutex
	owned   map[place]*owned
	reached map[place]position  // by the shards that the process has owned
	nodes   map[string]*session // the one that each node last called through
	all     map[*session]struct{}
	regions map[string]bool // those that the store is known to have
	members []Member
}

// Open creates or upgrades the tables in db. Nothing is served until [Server.Run].
func Open(ctx context.Context, db *sql.DB, opts Options) (*Server, error) {
	store, err := openStore(ctx, db)
	if err != nil {
		return nil, err
	}
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	s := &Server{
		opts: opts, store: store, saver: newSaver(store), token: rand.Text(), began: time.Now(), wanted: make(chan struct{}), changed: loop.NewSignal(),
		owned: map[place]*owned{}, reached: map[place]position{}, nodes: map[string]*session{}, all: map[*session]struct{}{}, regions: map[string]bool{},
	}
	s.self = Member{
		ID: schemas.NewStreamID(), Name: sqlrows.Text(opts.Name), Region: sqlrows.Text(opts.Region), URL: opts.URL, StandIn: opts.StandIn, tokenSHA256: digest(s.token),
	}
	s.Recounting = loop.NewTask(opts.Logger, "recounting ceilings")
	s.want = sync.OnceFunc(func() { close(s.wanted) })
	s.stopped, s.stop = context.WithCancel(context.Background())
	if !opts.StandIn {
		return s, s.addRegion(ctx, s.self.Region)
	}
	return s, nil
}

func digest(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:])
}

// Token is what the other allocators accept from this process's own gateway.
func (s *Server) Token() string { return s.token }

// nowUS never steps, whatever the machine's clock does.
func (s *Server) nowUS() int64 { return s.began.UnixMicro() + time.Since(s.began).Microseconds() }

func (s *Server) addRegion(ctx context.Context, region string) error {
	s.mu.RLock()
	known := s.regions[region]
	s.mu.RUnlock()
	if known {
		return nil
	}
	if err := s.store.addRegion(ctx, region); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.regions[region] = true
	s.want()
	return nil
}

// Run serves until ctx ends. It then passes its shards on, and closes the nodes' connections.
func (s *Server) Run(ctx context.Context) {
	defer func() {
		s.mu.Lock()
		s.stop()
		s.mu.Unlock()
		s.sessions.Wait()
	}()
	select {
	case <-ctx.Done():
		return
	case <-s.wanted:
	}
	loop.Run(ctx, s.assignShards, s.notify, s.recount, s.followAdjustments)
}

// Stats returns the load of each shard that this process serves.
func (s *Server) Stats() (shards []ShardState) {
	for _, o := range s.serving() {
		o.with(func(shard *allocator.Shard) {
			shards = append(shards, ShardState{Region: o.region, Shard: o.shard, Owner: s.self.ID, Fence: o.fence, Stats: shard.Stats()})
		})
	}
	return shards
}
