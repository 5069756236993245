package producer

import (
	"context"
	"sync"
	"testing"

	"github.com/tollbook/tollbook/schemas"
)

// restorable verifies only the streams that it knows, as the control store does.
type restorable struct {
	*rig
	known sync.Map
}

func (r *restorable) Register(_ context.Context, s schemas.Stream) error {
	r.known.Store(s.ID, true)
	return nil
}

func (r *restorable) Verified(ctx context.Context, id string) (schemas.Verified, error) {
	if _, known := r.known.Load(id); !known {
		return schemas.Verified{}, nil
	}
	return r.rig.Verified(ctx, id)
}

func TestAStreamThatTheRegistryLostRegistersAgain(t *testing.T) {
	for name, verifiedFirst := range map[string]bool{"after a verified seal": true, "before any": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := &restorable{rig: newRig(t)}
			r.opts.Registry = r
			r.stalled.Store(!verifiedFirst)
			p := r.open()
			if appendMany(t, p, 10); verifiedFirst {
				must(t, p.Drain(r.ctx()))
			}
			r.known.Clear()
			r.stalled.Store(false)
			appendMany(t, p, 10)
			must(t, p.Drain(r.ctx()))
			must(t, p.Close(r.ctx()))
		})
	}
}
