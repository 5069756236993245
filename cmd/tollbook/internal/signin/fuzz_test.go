package signin_test

import (
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/internal/testengines"
)

// FuzzTicket edits a true ticket, since each process signs with a key of its own.
func FuzzTicket(f *testing.F) {
	db, now := testengines.SQLite(f), time.Date(2026, 3, 10, 9, 0, 0, 0, time.UTC)
	sessions := must(signin.Open(f.Context(), db, must(control.Open(f.Context(), db)).Tokens, "secret"))
	link := must(sessions.SignLink(f.Context(), signin.Identity{Token: signin.BuiltInAdmin, Tenant: "contoso"}, now, time.Minute))
	signed := strings.TrimPrefix(link, signin.LinkPath)
	f.Add(uint8(0), uint8(0), "")
	f.Add(uint8(26), uint8(10), "")
	f.Add(uint8(15), uint8(0), "0")
	f.Add(uint8(255), uint8(0), "\n")
	f.Fuzz(func(t *testing.T, at, cut uint8, put string) {
		from := min(int(at), len(signed))
		ticket := string(slices.Replace([]byte(signed), from, min(from+int(cut), len(signed)), []byte(put)...))
		grant, err := sessions.CheckLink(t.Context(), ticket, now)
		if ticket == signed && (err != nil || grant.Tenant != "contoso") || ticket != signed && !errors.Is(err, signin.ErrInvalid) {
			t.Fatalf("%q gave %+v, %v", ticket, grant, err)
		}
	})
}
