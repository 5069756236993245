package node_test

import (
	"bytes"
	"os"
	"testing"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const openToAll = "anonymous: {plan: team}"

func TestTheLastKeyDoesNotBecomeAnAnonymousCaller(t *testing.T) {
	const id = "contoso/web/only"
	opts := store.Options{Actor: "test", Now: time.Now()}
	for way, remove := range map[string]func(*plane) uint64{
		"revoked": func(p *plane) uint64 { return must(p.Rules.RevokeKey(p.Context(), id, opts)).Snapshot },
		"deleted": func(p *plane) uint64 {
			return must(p.Rules.Delete(p.Context(), rules.KindCredential, id, opts)).Snapshot
		},
		"pruned": func(p *plane) uint64 { return p.apply(withKeys() + openToAll) },
	} {
		t.Run(way, func(t *testing.T) {
			p := newPlane(t)
			p.apply(withKeys() + openToAll)
			live := p.open(t.TempDir())
			live.want("only", "/", 200) // there has been no key yet, so the header is the upstream's
			away := live.crashed()      // it will see neither the key nor its removal
			p.push(withKeys("only") + openToAll)
			p.awaitPropagation(remove(p))

			refuses := func(n *running) {
				t.Helper()
				n.want("only", "/", 401)
				n.want("unknown", "/", 401)
				n.want("", "/", 200)
				n.stop()
			}
			refuses(live)
			fresh := p.open(t.TempDir())
			refuses(fresh)
			refuses(p.open(away))
			refuses(p.open(dirWithCache(t, asFirstReleased(fresh.dir))))
			p.goDown()
			refuses(p.open(away))
			refuses(p.open(fresh.dir))
		})
	}
}

// asFirstReleased returns a node's cache without the word that there have been keys.
func asFirstReleased(dir string) []byte {
	whole := must(nodewire.NewReader(bytes.NewReader(must(os.ReadFile(cachePath(dir))))).Next())
	whole.HadKeys = false
	var old bytes.Buffer
	check(nodewire.Write(&old, whole))
	return old.Bytes()
}
