package server

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io"
	"net"
	"path/filepath"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/consumers"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/internal/loop"
)

const (
	// firstContact is how long a start waits to learn about an external engine.
	firstContact = 3 * time.Second
	retryAfter   = time.Second
)

// broker is the way to Kafka, embedded or not.
type broker struct {
	options    []kgo.Opt
	replicated bool
	warned     []string
}

func (s *Server) connectBroker(ctx context.Context) (err error) {
	if s.opts.Kafka == "" {
		running, err := embedded.StartBroker(s.opts.Dir)
		if err != nil {
			return err
		}
		s.onClose(running.Close)
		s.broker.options = running.ClientOptions()
		return nil
	}
	if s.broker.options, err = address.KafkaOptions(s.opts.Kafka); err != nil {
		return fmt.Errorf("%w: %w", ErrOptions, err)
	}
	// Kafka may be down, and a gateway must start all the same.
	ctx, cancel := context.WithTimeout(ctx, firstContact)
	defer cancel()
	if s.broker.replicated, err = s.ensureTopics(ctx); err != nil {
		s.opts.Logger.Warn("Kafka is not usable yet; records wait in the spool", "error", err)
	}
	return nil
}

// ensureTopics runs at the start, and then only on the consumer's goroutine.
func (s *Server) ensureTopics(ctx context.Context) (replicated bool, err error) {
	warnings, replicated, err := engines.EnsureTopics(ctx, s.broker.options, s.opts.Kafka == "")
	for _, warning := range warnings {
		if !slices.Contains(s.broker.warned, warning) {
			s.broker.warned = append(s.broker.warned, warning)
			s.opts.Logger.Warn(warning)
		}
	}
	return replicated, err
}

// startConsumer moves messages from Kafka to the stores.
func (s *Server) startConsumer() {
	consumer := consumers.NewConsumer(s.messages)
	s.metrics.MustRegister(readings(func(send sender) {
		send(counter, "consumed_messages_total", "Messages moved from Kafka to the stores, copies included.", float64(consumer.Stored()), nil)
	}))
	s.onceMigrated(func(ctx context.Context) {
		consumer.Run(ctx, s.broker.options, func(ctx context.Context) error {
			_, err := s.ensureTopics(ctx)
			return err
		})
	}, consumer.Task)
}

// stores is the warehouse and the control store, embedded or not.
type stores struct {
	control  *sql.DB
	dsn      string
	embedded *embedded.ClickHouse // nil if external
	// These three are nil in an allocator that has no warehouse.
	warehouse *books.Warehouse
	keeper    *proof.Keeper
	messages  *consumers.Store
	// migrated is closed once the warehouse has this binary's tables.
	migrated chan struct{}
}

func (s *Server) openStores(ctx context.Context) (err error) {
	if s.opts.Postgres != "" {
		s.control, err = engines.OpenPostgres(s.opts.Postgres)
	} else {
		s.control, err = engines.OpenSQLite(filepath.Join(s.opts.Dir, embedded.ControlFile))
	}
	if err != nil {
		return err
	}
	s.onClose(s.control.Close)
	if !s.opts.keepsBooks() && s.opts.ClickHouse == "" {
		return nil // an allocator can do without a warehouse
	}

	if s.dsn = s.opts.ClickHouse; s.dsn == "" {
		s.embedded, err = embedded.StartClickHouse(ctx, embedded.Options{Dir: s.opts.Dir, Progress: s.opts.Progress, Logger: s.opts.Logger})
		if err != nil {
			return err
		}
		s.onClose(s.embedded.Close)
		s.dsn = s.embedded.DSN()
	}
	_, cluster, err := engines.ClickHouseNames(s.dsn)
	if err != nil {
		return fmt.Errorf("%w: %w", ErrOptions, err)
	}
	conn, err := engines.OpenClickHouse(s.dsn)
	if err != nil {
		return err
	}
	s.onClose(conn.Close)
	s.warehouse = books.New(conn, cluster, proof.NewCatalog(s.control))
	if s.keeper, err = proof.Open(ctx, s.control, s.warehouse, proof.Options{Logger: s.opts.Logger}); err != nil {
		return err
	}
	s.messages = consumers.NewStore(s.warehouse, s.keeper.Intake, consumers.Options{Logger: s.opts.Logger})

	s.migrated = make(chan struct{})
	err = s.migrateWarehouse(ctx)
	if s.embedded != nil || !unreachable(err) {
		return err
	}
	s.opts.Logger.Warn("ClickHouse is out of reach; records wait in Kafka and the spools", "error", err)
	s.background(func(ctx context.Context) error {
		for loop.Pause(ctx, retryAfter, nil) {
			if err := s.migrateWarehouse(ctx); !unreachable(err) {
				return err
			}
		}
		return nil
	})
	return nil
}

// unreachable tells an engine that may come back from one that has said no.
func unreachable(err error) bool {
	_, network := errors.AsType[net.Error](err)
	return network || errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF)
}

func (s *Server) migrateWarehouse(ctx context.Context) error {
	if s.embedded == nil {
		if err := engines.EnsureDatabase(ctx, s.dsn); err != nil {
			return err
		}
	}
	if err := s.warehouse.Migrate(ctx); err != nil {
		return err
	}
	close(s.migrated)
	return nil
}

// onceMigrated runs work in the background, as soon as the warehouse is ready for it.
// From then on, /metrics says whether each of its tasks is failing.
func (s *Server) onceMigrated(work func(context.Context), tasks ...*loop.Task) {
	s.background(func(ctx context.Context) error {
		select {
		case <-ctx.Done():
		case <-s.migrated:
			s.watchTasks(tasks...)
			work(ctx)
		}
		return nil
	})
}
