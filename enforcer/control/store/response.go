package store

import (
	"context"
	"database/sql"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// silentNodeCounts is how long a silent node is taken to be serving still, or about to restart.
const silentNodeCounts = 10 * time.Minute

// ForwardAuthNode is a node that answers another proxy, and so never sees the responses.
type ForwardAuthNode struct {
	Name     string
	Services []string // empty for all
}

// guardResponses refuses changes after which such a node would answer 500 to requests
// that it serves now. Forced, it marks them for the audit trail.
func guardResponses(ctx context.Context, tx *sql.Tx, current, next *rules.Snapshot, changes []Change, opts Options) (err error) {
	nodes := opts.ForwardAuth
	if !opts.Serving {
		if nodes, err = forwardAuthNodes(ctx, tx, opts.Now); err != nil {
			return err
		}
	}
	var causes []string
	for _, node := range nodes {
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
			return Refusal(fmt.Sprintf("%s. Node %q answers forward-auth or Envoy, where tollbook never sees the response, so these requests would get 500. "+
				"Leave that out, or serve them by the reverse proxy or the middleware. If none of them comes that way, "+
				"narrow the node with --services, or have an admin force the change (--force --reason, on `tollbook apply` too)",
				strings.Join(causes[:min(len(causes), namedInNotice)], "; "), node.Name))
		}
	}
	return nil
}

// forwardAuthNodes returns one node for each set of services.
func forwardAuthNodes(ctx context.Context, tx *sql.Tx, now time.Time) (nodes []ForwardAuthNode, err error) {
	err = sqlrows.Each(ctx, tx, `SELECT min(name), services FROM nodes WHERE forward_auth AND NOT stopped AND seen_us > $1 GROUP BY services ORDER BY services`,
		[]any{now.Add(-silentNodeCounts).UnixMicro()}, func(rows *sql.Rows) error {
			var node ForwardAuthNode
			var services []byte
			err := rows.Scan(&node.Name, &services)
			if err == nil {
				err = json.Unmarshal(services, &node.Services)
			}
			nodes = append(nodes, node)
			return err
		})
	return nodes, err
}
