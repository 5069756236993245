// Package reconcile sets the records beside the counters that decided them and
// the limits then in force.
package reconcile

import (
	"context"
	"errors"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2/lib/driver"

	"github.com/tollbook/tollbook/consumers"
)

// Bounds on [Options.Rows].
const (
	DefaultRows = 100
	MaxRows     = 10_000
)

// Options narrows a report. The zero value works.
type Options struct {
	// Tenant keeps one tenant's totals and limits, and leaves out the rules that
	// tenants share. The proof still covers everyone.
	Tenant string
	// Rows bounds each list of rows. 0 is [DefaultRows].
	Rows int
	// Wait is how long streams get to deliver what they have already written.
	Wait time.Duration
}

// Run reconciles r, rounded out to quarter hours. warehouse is the connection
// that books was opened on. Bad options are a [consumers.ErrBadQuery].
func Run(ctx context.Context, warehouse driver.Conn, books *consumers.Books, r consumers.Range, opts Options) (Report, error) {
	return Report{}, errors.ErrUnsupported
}
