package store

import (
	"context"
	"database/sql"
	"fmt"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// guardResponses refuses changes after which such a node would answer 500 to requests
// that it serves now. Forced, it marks them for the audit trail.
func guardResponses(ctx context.Context, tx *sql.Tx, current, next *rules.Snapshot, changes []controldb.Change, opts Options) (err error) {
	proxied := opts.ForwardAuth
	if !opts.Serving {
		if proxied, err = nodes.ListForwardAuth(ctx, tx, opts.Now); err != nil {
			return err
		}
	}
	var causes []string
	for _, node := range proxied {
		check := rules.NewResponseCheck(current, next, node.Services, opts.Now)
		for i, c := range changes {
			switch cause := check.Worsened(c.Kind, c.ID); {
			case cause == "":
			case !opts.Force:
				causes = append(causes, cause)
			case !strings.HasPrefix(string(c.Action), string(forced)):
				changes[i].Action = forced + c.Action
			}
		}
		if len(causes) > 0 {
			causes = slices.Compact(causes)
			return sqlrows.InvalidError(fmt.Sprintf("%s. Node %q answers forward-auth or Envoy, where tollbook never sees the response, so these requests would get 500. "+
				"Leave that out, or serve them by the reverse proxy or the middleware. If none of them comes that way, "+
				"narrow the node with --services, or have an admin force the change (--force --reason, on `tollbook apply` too)",
				strings.Join(causes[:min(len(causes), namedInNotice)], "; "), node.Name))
		}
	}
	return nil
}
