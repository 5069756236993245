package server

import (
	"context"
	"time"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/internal/embedded"
)

// recordRestore tells the ledger if `tollbook restore` has just filled the data directory.
// It runs before the control role starts, so that the restore is the next entry in the audit trail.
func (s *Server) recordRestore(ctx context.Context) error {
	return embedded.TakeRestore(s.opts.Dir, func(backup string, at time.Time) error {
		plane, err := control.Open(ctx, s.control)
		if err != nil {
			return err
		}
		ledger, err := billing.Open(ctx, s.control, s.warehouse, s.keeper, plane.Rules, billing.Options{Logger: s.opts.Logger})
		if err != nil {
			return err
		}
		return ledger.Series.NoteRestore(ctx, backup, at)
	})
}
