package server

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/spending"
	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/consumers/topology"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// kafkaStartTimeout is how long a start waits to check the topics of an external Kafka.
	kafkaStartTimeout = 3 * time.Second
	migrateRetryEvery = time.Second
)

// LostFolderAdvice says what to do when a data directory has lost one of its two stores.
const LostFolderAdvice = "put it back, or `tollbook restore` a backup; only if it is lost for good, run `tollbook shards replace 1`"

// broker is the process's access to Kafka, embedded or not.
type broker struct {
	options    []kgo.Opt
	embedded   *embedded.Broker // nil if external
	replicated bool
	logger     *slog.Logger
	warned     []string
}

func connectBroker(ctx context.Context, p *process) (_ *broker, err error) {
	b := &broker{logger: p.opts.Logger}
	if p.opts.Kafka == "" {
		if b.embedded, err = embedded.StartBroker(p.opts.Dir); err != nil {
			return nil, err
		}
		p.onClose(b.embedded.Close)
		b.options = b.embedded.ClientOptions()
		return b, nil
	}
	if b.options, err = address.KafkaOptions(p.opts.Kafka); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrOptions, err)
	}
	// Kafka may be down, and a gateway must start all the same.
	ctx, cancel := context.WithTimeout(ctx, kafkaStartTimeout)
	defer cancel()
	if b.replicated, err = b.ensureTopics(ctx); err != nil {
		b.logger.Warn("Kafka is not usable yet; records wait in the spool", "error", err)
	}
	return b, nil
}

// ensureTopics logs each warning about the topics once. It needs no lock: it runs at
// the start, and after that only from the consumer, one call at a time.
func (b *broker) ensureTopics(ctx context.Context) (replicated bool, err error) {
	warnings, replicated, err := engines.EnsureTopics(ctx, b.options, b.embedded != nil)
	for _, warning := range warnings {
		if !slices.Contains(b.warned, warning) {
			b.warned = append(b.warned, warning)
			b.logger.Warn(warning)
		}
	}
	return replicated, err
}

// startConsumer moves messages from Kafka to the stores.
func startConsumer(p *process, b *broker, s *stores) {
	consumer := consumers.NewConsumer(s.messages)
	p.metrics.add(func(send sender) {
		send(counter, "consumed_messages_total", "Messages moved from Kafka to the stores, copies included.", float64(consumer.Stored()), nil)
	})
	if b.embedded != nil {
		b.embedded.KeepFor(s.messages.Groups)
	}
	s.onceMigrated(func(ctx context.Context) {
		p.metrics.add(func(send sender) {
			for _, task := range consumer.Tasks() {
				send.task(task.Name, task.Failing())
			}
		})
		consumer.Run(ctx, b.options, func(ctx context.Context) error {
			_, err := b.ensureTopics(ctx)
			return err
		})
	})
}

// stores is the warehouse and the control store, embedded or not.
type stores struct {
	*process
	control *sql.DB
	// plane is opened by the control role or the allocator, whichever starts first.
	plane    control.Plane
	dsn      string
	embedded *embedded.ClickHouse // nil if external
	// These three are nil in an allocator that has no warehouse.
	warehouse *books.Warehouse
	keeper    *proof.Keeper
	messages  *consumers.Store
	// adjuster is nil without the control role.
	adjuster *spending.Adjuster
	// migrated is closed once a shard of the warehouse has this binary's tables.
	migrated chan struct{}
}

func openStores(ctx context.Context, p *process) (s *stores, err error) {
	s = &stores{process: p}
	if s.opts.Postgres != "" {
		s.control, err = engines.OpenPostgres(s.opts.Postgres)
	} else {
		s.control, err = engines.OpenSQLite(filepath.Join(s.opts.Dir, embedded.ControlFile))
	}
	if err != nil {
		return nil, err
	}
	s.onClose(s.control.Close)
	s.metrics.addPing("the control store", s.control.PingContext)
	if !s.opts.keepsBooks() && s.opts.ClickHouse == "" {
		return s, nil // an allocator can do without a warehouse
	}
	return s, s.openWarehouse(ctx)
}

// openWarehouse succeeds while an external ClickHouse is down, and then migrates it once it is back.
func (s *stores) openWarehouse(ctx context.Context) (err error) {
	if s.dsn = s.opts.ClickHouse; s.dsn == "" {
		s.embedded, err = embedded.StartClickHouse(ctx, embedded.Options{Dir: s.opts.Dir, Progress: s.opts.Progress, Logger: s.opts.Logger})
		if err != nil {
			return err
		}
		s.onClose(s.embedded.Close)
		s.dsn = s.embedded.DSN()
	}
	shards, err := topology.Open(s.dsn, s.control, s.opts.Logger)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrOptions, err)
	}
	s.onClose(shards.Close)
	s.warehouse = books.New(shards, proof.NewCatalog(s.control))
	if s.keeper, err = proof.Open(ctx, s.control, s.warehouse, proof.Options{Logger: s.opts.Logger}); err != nil {
		return err
	}
	s.messages = consumers.NewStore(s.warehouse, s.keeper.Intake, consumers.Options{Logger: s.opts.Logger})
	s.metrics.addPing("the warehouse", s.warehouse.Ping)

	s.migrated = make(chan struct{})
	s.metrics.addTasks(shards.Task)
	shards.Task.Message = "the warehouse, or a shard of it, cannot be used; its records wait in Kafka and the spools"
	// A process starts beside the wrong server too, since only its API can replace that with the right one.
	err = shards.Sync(ctx)
	if s.embedded != nil && errors.Is(err, topology.ErrWrongServer) {
		s.opts.Logger.Error(embedded.WarehouseDir(s.opts.Dir) + " and the control store do not belong together, so one was emptied or replaced; " + LostFolderAdvice)
	}
	mayPass := shards.Usable() || errors.Is(err, topology.ErrWrongServer) || s.embedded == nil && unreachable(err)
	if errors.Is(err, topology.ErrNewer) || err != nil && !mayPass {
		return err
	}
	s.background(func(ctx context.Context) error {
		for !shards.Usable() {
			if !loop.Pause(ctx, migrateRetryEvery, nil) {
				return nil
			}
			if err := shards.Sync(ctx); errors.Is(err, topology.ErrNewer) {
				return err
			}
		}
		close(s.migrated)
		shards.Run(ctx)
		return nil
	})
	return nil
}

// unreachable reports whether err is a failure to reach an engine, which may pass, and not the engine's own refusal.
func unreachable(err error) bool {
	_, network := errors.AsType[net.Error](err)
	return network || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

// onceMigrated runs work in the background, as soon as the warehouse is ready for it.
// From then on, /metrics says whether each of its tasks is failing.
func (s *stores) onceMigrated(work func(context.Context), tasks ...*loop.Task) {
	s.background(func(ctx context.Context) error {
		select {
		case <-ctx.Done():
		case <-s.migrated:
			s.metrics.addTasks(tasks...)
			work(ctx)
		}
		return nil
	})
}

// backup returns an archive of the data directory. Its file is already unlinked, so closing it frees the space.
func (s *stores) backup(ctx context.Context) (io.ReadCloser, error) {
	// An archive of an emptied warehouse would look sound, and could push a good one out of rotation.
	if err := s.warehouse.Topology.Conn().Ping(ctx); errors.Is(err, topology.ErrWrongServer) {
		return nil, err
	}
	dir, err := os.MkdirTemp(filepath.Join(s.opts.Dir, embedded.TempDir), "download")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	archive := filepath.Join(dir, "archive")
	err = embedded.Backup(ctx, archive, embedded.Source{Dir: s.opts.Dir, Control: s.control, ClickHouse: s.embedded, Hold: s.keeper.Hold})
	if err != nil {
		return nil, err
	}
	return os.Open(archive)
}
