package doctor

import (
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"
	"github.com/dustin/go-humanize"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
	"github.com/tollbook/tollbook/internal/address"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/internal/embedded"
	"github.com/tollbook/tollbook/internal/engines"
	"github.com/tollbook/tollbook/schemas"
)

// backlog is more messages than consumers that keep up leave waiting.
const backlog = 1_000_000

func (n *notes) unreachable(ctx context.Context, flag string, err error) {
	if ctx.Err() != nil { // a driver's own words may then be just "client closed"
		n.add(Fail, "start it, or correct "+flag, "it cannot be used: it did not answer in time (%v)", err)
		return
	}
	n.add(Fail, "start it, or correct "+flag, "it cannot be used: %v", err)
}

func kafka(ctx context.Context, n *notes, o *server.Options) {
	opts, err := address.KafkaOptions(o.Kafka)
	if err != nil {
		n.advised(Fail, err.Error(), "correct --kafka")
		return
	}
	topics, err := engines.InspectTopics(ctx, opts)
	if err != nil {
		n.unreachable(ctx, "--kafka", err)
		return
	}
	missing := false
	for _, t := range topics {
		switch {
		case t.Missing:
			missing = true
			n.add(Warn, "serve creates it, if its user may; otherwise create it with cleanup.policy=delete", "topic %s does not exist", t.Name)
		case t.Fault != nil:
			n.advised(Fail, t.Fault.Error(), "")
		case len(t.Risks) == 0:
			n.ok("topic %s has %d partitions, and sound settings", t.Name, t.Partitions)
		}
		for _, risk := range t.Risks {
			n.advised(Warn, "topic "+t.Name+" "+risk, "")
		}
	}
	if missing {
		return
	}
	lag, err := engines.ConsumerLag(ctx, opts)
	switch waiting := lag[schemas.AccessTopic] + lag[schemas.NotesTopic]; {
	case err != nil:
		n.add(Warn, "try again, and then allow Describe on the group "+engines.Group, "the consumers' lag is not known: %v", err)
	case waiting > backlog:
		n.add(Warn, "see that the consumers run, or add some", "the consumers' lag is %s", humanize.Comma(waiting))
	default:
		n.ok("the consumers' lag is %s", humanize.Comma(waiting))
	}
}

func embeddedClickHouse(_ context.Context, n *notes, _ *server.Options) {
	switch path, err := embedded.FindLibrary(); {
	case err != nil:
		n.advised(Fail, err.Error(), "correct that variable, or unset it")
	case path == "":
		n.ok("the first start will fetch the embedded engine with npm")
	default:
		n.ok("the embedded engine is %s", path)
	}
}

func clickHouse(ctx context.Context, n *notes, o *server.Options) {
	conn, err := engines.OpenClickHouseServer(o.ClickHouse, patience)
	if err != nil {
		n.advised(Fail, err.Error(), "correct --clickhouse")
		return
	}
	defer func() { _ = conn.Close() }()
	hello, err := conn.ServerVersion()
	if err != nil {
		n.unreachable(ctx, "--clickhouse", err)
		return
	}
	if v := hello.Version; v.Major < 26 || v.Major == 26 && v.Minor < 2 {
		n.add(Fail, "upgrade it to 26.2 or later", "it is version %v", v)
		return
	}
	database, cluster, _ := engines.ClickHouseNames(o.ClickHouse) // it has been parsed once
	var exists uint8
	if err := conn.QueryRow(ctx, "EXISTS DATABASE `"+database+"`").Scan(&exists); err != nil {
		n.unreachable(ctx, "--clickhouse", err)
		return
	}
	if n.ok("it is version %v", hello.Version); exists == 0 {
		n.add(Warn, "serve creates it, if its user may", "database %s does not exist", database)
	}
	var members uint64
	if cluster != "" && conn.QueryRow(ctx, `SELECT count() FROM system.clusters WHERE cluster = ?`, cluster).Scan(&members) == nil && members == 0 {
		n.add(Fail, "name one from system.clusters in --clickhouse", "it has no cluster %s", cluster)
	}
	n.clock(0, func() (now time.Time, err error) {
		err = conn.QueryRow(ctx, `SELECT now64(6)`).Scan(&now)
		return now, err
	})
	clickHouseDisks(ctx, n, conn)
}

func clickHouseDisks(ctx context.Context, n *notes, conn driver.Conn) {
	var disks []struct {
		Name  string `ch:"name"`
		Free  uint64 `ch:"free_space"`
		Total uint64 `ch:"total_space"`
	}
	if err := conn.Select(ctx, &disks, `SELECT name, free_space, total_space FROM system.disks WHERE NOT is_remote ORDER BY name`); err != nil {
		n.add(Warn, "grant SELECT on system.disks, or watch them yourself", "its disks cannot be read: %v", err)
	}
	for _, d := range disks {
		warehouseRoom(n, "its disk "+d.Name, d.Free, d.Total)
	}
}

func postgres(ctx context.Context, n *notes, o *server.Options) {
	db, err := engines.OpenPostgres(o.Postgres)
	if err != nil {
		n.advised(Fail, err.Error(), "correct --postgres")
		return
	}
	defer func() { _ = db.Close() }()
	var version, encoding string
	var mayCreate, synced bool
	var free int
	err = db.QueryRowContext(ctx, `
		SELECT current_setting('server_version'), current_setting('server_encoding'), current_setting('fsync') = 'on',
			COALESCE(has_schema_privilege(current_schema(), 'CREATE'), FALSE),
			current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
				- (SELECT sum(numbackends) - 1 FROM pg_stat_database)`).Scan(&version, &encoding, &synced, &mayCreate, &free)
	if errors.Is(err, engines.ErrReadOnly) {
		n.add(Fail, "name the primary in --postgres", "it takes no writes")
		return
	} else if err != nil {
		n.unreachable(ctx, "--postgres", err)
		return
	}
	if n.ok("it is version %s", version); encoding != "UTF8" {
		n.add(Warn, "use a database with the encoding UTF8", "its encoding is %s, which may refuse or garble names", encoding)
	}
	if free < engines.PoolSize {
		n.add(Warn, "raise max_connections", "it has room for %d more connections, and a process may open %d", free, engines.PoolSize)
	}
	if !mayCreate {
		n.add(Fail, "grant the user CREATE on a schema in its search_path", "the user cannot create tables")
	}
	if !synced {
		n.add(Warn, "turn fsync on", "a crash can undo commits, such as an invoice or a seal whose spool was freed")
	}
	n.clock(0, func() (now time.Time, err error) {
		err = db.QueryRowContext(ctx, `SELECT clock_timestamp()`).Scan(&now)
		return now, err
	})
}

// control asks what a gateway asks all the time, about a stream that there is not.
func control(ctx context.Context, n *notes, o *server.Options) {
	api, err := client.NewTransport(o.Trust).New(o.Control, strings.TrimSpace(o.NodeToken))
	if err != nil {
		return // the options' check has said so
	}
	ask := func() (time.Time, error) {
		response, err := api.Do(ctx, client.Request{Method: http.MethodGet, Path: "/streams/doctor/verified"})
		if err != nil {
			return time.Time{}, err
		}
		now, _ := http.ParseTime(response.Header.Get("Date")) // net/http always sends one
		return now, response.Body.Close()
	}
	_, err = ask()
	switch problem, _ := errors.AsType[*client.Problem](err); {
	case problem != nil && (problem.Status == http.StatusUnauthorized || problem.Status == http.StatusForbidden):
		n.add(Fail, "set TOLLBOOK_NODE_TOKEN to a token with the node role", "it refuses the node token: %v", err)
	case err != nil:
		n.unreachable(ctx, "--control", err)
	default:
		n.ok("it answers, and takes the node token")
		n.clock(time.Second, ask)
	}
}
