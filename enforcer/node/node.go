// Package node puts tollbook inside a Go service: [Open] a node, wrap the
// service's handler with it, and close it when the service stops.
//
// Once it is open, no request waits for the control plane, Kafka or ClickHouse.
// It follows the control plane's snapshots, and keeps the last good one in its
// directory to start from when the control plane is down. It shares its
// limits with the other nodes through the allocators, and a request waits for one
// no longer than [Options.WaitBudget], or 250 ms for a ceiling.
//
// A panic in one of the node's goroutines ends the process, which the spool
// survives. Serving on with rules that no longer change would be worse.
package node

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/sourcegraph/conc/pool"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/nodewire"
	"github.com/tollbook/tollbook/producer"
)

// Names inside a node's directory.
const (
	spoolDir     = "spool"
	countersFile = "counters"
	stateDir     = "node" // holds the rest, none of which needs a backup
	lockFile     = "lock"
	cacheFile    = "snapshot"
	streamFile   = "stream"
	peersFile    = "allocators"
	tempDir      = "tmp"
)

// closeWait is how long Close may take if its context has no deadline.
const closeWait = 10 * time.Second

// Options configures a node. URL, Token, Kafka and Dir are required.
type Options struct {
	// URL is the control plane's admin address, such as http://control:8081.
	URL string
	// Token is a token with the node role.
	Token string
	// TLS is for https URLs: the control plane's and the allocators'. If it is nil,
	// the system's authorities are trusted.
	TLS *tls.Config
	// Kafka is the brokers, as the flag --kafka takes them: host:port,host:port or
	// kafka://user:password@host:port?tls=true&sasl=scram-sha-512.
	Kafka string
	// Dir holds the spool and the last good snapshot. It must
	// outlive the process, and belong to this node alone.
	Dir string

	// Services are the services that the node serves, or all if it is empty. The
	// node gets no other service, and no rule that could only apply to another.
	Services []string
	// Name and Region go in every record. The default name is the host's. Each
	// region has its own count of every limit but the ceilings, and its place in a rollout.
	Name, Region string
	// WaitBudget is how long a request may wait for an allocator before it is admitted
	// on debt, 5 ms if nil. With 0, only ceilings ever wait.
	WaitBudget *time.Duration
	// SpoolBytes and WhenFull are MaxBytes and WhenFull of [producer.Options].
	SpoolBytes int64
	WhenFull   producer.FullPolicy
	// Logger is [slog.Default] if nil.
	Logger *slog.Logger

	// Host is for the tollbook command, whose engines have no address. Other
	// programs leave it nil.
	Host *nodewire.Host
}

// connect returns the node's surroundings. It makes no connection yet.
func (o *Options) connect(via client.Transport) (host nodewire.Host, err error) {
	if o.Host != nil {
		host = *o.Host
	}
	token := strings.TrimSpace(o.Token) // a secret that comes from a file ends in a newline
	if o.Dir == "" || host.Control == nil && (o.URL == "" || token == "") || host.Kafka == nil && o.Kafka == "" {
		return host, errors.New("a node needs the options URL, Token, Kafka and Dir")
	}
	if o.WaitBudget != nil && (*o.WaitBudget < 0 || *o.WaitBudget > time.Second) {
		return host, fmt.Errorf("the wait budget must be from 0 to 1s, not %v", *o.WaitBudget)
	}
	if host.Control == nil {
		api, err := via.New(strings.TrimSpace(o.URL), token)
		if err != nil {
			return host, err
		}
		host.Control = remote{api}
	}
	if host.Waiting == nil {
		host.Waiting = func(error) {}
	}
	if host.Kafka == nil {
		host.Kafka, err = address.KafkaOptions(o.Kafka)
	}
	return host, err
}

// Node is a [gateway.Gateway] with everything behind it running.
type Node struct {
	*gateway.Gateway
	opts     Options
	via      client.Transport // to the control plane and the allocators
	lock     *flock.Flock
	follower *follower
	reporter *reporter // nil if the node is not listed
	lessee   *lessee   // nil if the node counts alone
	enforcer *enforcer.Enforcer
	producer *producer.Producer

	stopLoops func()
	closing   sync.Once

	publishing  sync.Mutex
	publishedUS int64
}

// Open gets a snapshot, recovers what an earlier node left in the directory and
// starts a new stream. ctx bounds only the opening.
//
// If the control plane is down, the node starts from its cached snapshot. With
// none, Open logs why it waits and tries again until ctx ends. A token that is
// refused is an error at once. Open never waits for Kafka.
func Open(ctx context.Context, opts Options) (_ *Node, err error) {
	hostname, _ := os.Hostname()
	opts.Name, opts.Logger = cmp.Or(opts.Name, hostname, "tollbook"), cmp.Or(opts.Logger, slog.Default())
	via := client.NewTransport(opts.TLS)
	host, err := opts.connect(via)
	if err != nil {
		return nil, err
	}
	services, err := nodewire.Cluster(opts.Services)
	if err != nil {
		return nil, err
	}
	state := filepath.Join(opts.Dir, stateDir)
	region := cut(opts.Region, nodewire.MaxNameBytes)
	f := &follower{control: host.Control, services: services, region: region, log: opts.Logger, install: func(*rules.Snapshot) {}, changed: make(signal, 1)}
	if _, afar := host.Control.(remote); afar {
		f.cache = &cache{
			path: filepath.Join(state, cacheFile), tempDir: filepath.Join(state, tempDir),
			services: services, region: region, log: opts.Logger, overgrown: make(signal, 1),
		}
	}
	n := &Node{opts: opts, via: via, follower: f}
	if n.lock, err = lockState(state); err != nil {
		return nil, err
	}
	if err := n.start(ctx, host); err != nil {
		return nil, errors.Join(err, n.release())
	}
	return n, nil
}

// lockState takes the node's folder, and clears what a crash left half written.
func lockState(dir string) (*flock.Flock, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("creating the node's directory: %w", err)
	}
	lock := flock.New(filepath.Join(dir, lockFile))
	if locked, err := lock.TryLock(); err != nil {
		return nil, fmt.Errorf("locking %s: %w", dir, err)
	} else if !locked {
		return nil, fmt.Errorf("%s is in use; stop the node that has it, or give each its own directory", filepath.Dir(dir))
	}
	temp := filepath.Join(dir, tempDir)
	if err := errors.Join(os.RemoveAll(temp), os.Mkdir(temp, 0o700)); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return lock, nil
}

func (n *Node) start(ctx context.Context, host nodewire.Host) (err error) {
	f, opts := n.follower, &n.opts
	if err := f.start(ctx, host.Waiting); err != nil {
		return err
	}
	recording := producer.Options{
		Dir: filepath.Join(opts.Dir, spoolDir), Node: opts.Name, Region: opts.Region, Kafka: host.Kafka, Registry: host.Control,
		MaxBytes: opts.SpoolBytes, WhenFull: opts.WhenFull, Replicated: host.Replicated, Logger: opts.Logger,
	}
	if n.publishedUS = time.Now().UnixMicro(); host.Alone {
		err = n.countAlone(recording)
	} else {
		err = n.countInFleet(recording, host)
	}
	if err != nil {
		return err
	}
	f.install = n.enforcer.SetSnapshot
	n.Gateway = gateway.New(n.enforcer, n.producer, gateway.Options{Log: opts.Logger})
	stopLeasing := func() {}
	if n.lessee != nil {
		stopLeasing = startLoops(n.lessee.run)
		n.lessee.awaitOwners(ctx)
	}
	loops := []func(context.Context){f.run, n.publishOnTime}
	if f.cache != nil {
		loops = append(loops, f.cache.compactWhenDue)
	}
	if !host.Unlisted {
		// Propagation waits for the node from before its first request.
		n.reporter = n.newReporter()
		<-f.changed
		n.reporter.send(ctx, reportBudget, false)
		loops = append(loops, n.reporter.run)
	}
	stop := startLoops(loops...)
	n.stopLoops = func() {
		stop()
		stopLeasing()
	}
	return nil
}

// countInFleet leaves what has been spent to the allocators, which know the node by its stream.
func (n *Node) countInFleet(recording producer.Options, host nodewire.Host) (err error) {
	if n.producer, err = producer.Open(recording); err != nil {
		return err
	}
	stream, budget := n.producer.Status().Stream, *cmp.Or(n.opts.WaitBudget, new(allocator.DefaultWaitBudget))
	n.lessee = &lessee{
		Node: allocator.NewNode(stream, budget), stream: stream, region: n.opts.Region, own: host.Allocator,
		control: strings.TrimSpace(n.opts.URL), token: cmp.Or(host.AllocatorToken, strings.TrimSpace(n.opts.Token)),
		via: n.via, stateDir: filepath.Join(n.opts.Dir, stateDir), log: n.opts.Logger, peers: map[string]*peer{},
	}
	n.enforcer = enforcer.New(n.follower.snapshot, enforcer.Options{Leases: n.lessee.Node})
	if host.Leasing != nil {
		host.Leasing(n.lessee.Node)
	}
	return nil
}

// startLoops runs the loops until stop. A panic in one ends the others, and then the process.
func startLoops(loops ...func(context.Context)) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	running := pool.New().WithContext(ctx).WithCancelOnError()
	for _, loop := range loops {
		running.Go(func(ctx context.Context) error { loop(ctx); return nil })
	}
	stopped := make(chan struct{})
	go func() {
		_ = running.Wait() // the loops return no error
		close(stopped)
	}()
	return func() {
		cancel()
		<-stopped
	}
}

func (n *Node) release() error {
	n.via.Close()
	if cache := n.follower.cache; cache != nil {
		cache.closeFile()
	}
	return n.lock.Close()
}

// Drain waits until the warehouse holds all that the node has recorded and counted so far.
func (n *Node) Drain(ctx context.Context) error {
	n.publishCounts()
	return n.producer.Drain(ctx)
}

// Close lets the requests in flight finish, tells the control plane that the node
// has stopped, ends the stream and delivers it. It waits for as long as ctx allows,
// or 10 seconds if ctx has no deadline. What is not delivered by then stays in the
// spool for the next [Open], and is no error. Closing again does nothing.
//
// Stop the server first: a closed node serves nobody.
func (n *Node) Close(ctx context.Context) (err error) {
	if _, bounded := ctx.Deadline(); !bounded {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, closeWait)
		defer cancel()
	}
	n.closing.Do(func() {
		if n.opts.Host == nil { // a host has done this, with its servers
			err = n.Shutdown(ctx)
		}
		if n.lessee != nil {
			n.lessee.leave(ctx)
		}
		if n.stopLoops(); n.reporter != nil {
			n.reporter.send(context.WithoutCancel(ctx), reportBudget, true)
		}
		n.publishCounts()
		err = errors.Join(err, n.producer.Close(ctx), n.release())
	})
	return err
}
