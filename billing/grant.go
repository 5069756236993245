package billing

import (
	"cmp"
	"context"
	"database/sql"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/audit"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/loop"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// Grant is money that a tenant's usage may draw on.
type Grant struct {
	V         int              `json:"v"`
	Seq       int64            `json:"seq"` // its place in the ledger
	ID        string           `json:"id"`
	Tenant    string           `json:"tenant"`
	Currency  string           `json:"currency"`
	Amount    schemas.Quantity `json:"amount"`
	AddedAt   time.Time        `json:"added_at"`
	ExpiresAt time.Time        `json:"expires_at,omitzero"`
	Reason    string           `json:"reason,omitempty"`
	Actor     string           `json:"actor,omitempty"`
	// RevokedAt is when its unused part was taken back. A later entry of the ledger says so.
	RevokedAt time.Time `json:"revoked_at,omitzero"`
}

// The kinds of entry in the ledger of grants.
const (
	entryGrant  = "grant"
	entryRevoke = "revoke"
)

func (g *Grant) expiryUS() int64 {
	if g.ExpiresAt.IsZero() {
		return math.MaxInt64
	}
	return g.ExpiresAt.UnixMicro()
}

// EndUS returns when the grant expires or was taken back, or [math.MaxInt64].
func (g *Grant) EndUS() int64 {
	if g.RevokedAt.IsZero() {
		return g.expiryUS()
	}
	return g.RevokedAt.UnixMicro()
}

// startUS is when the grant came to exist. One that was added after its expiry was brought over from other books, and always has.
func (g *Grant) startUS() int64 {
	if g.expiryUS() <= g.AddedAt.UnixMicro() {
		return 0
	}
	return g.AddedAt.UnixMicro()
}

// readGrants returns the grants that meet a condition, in the order in which they were added.
func readGrants(ctx context.Context, db sqlrows.Querier, where string, args ...any) ([]Grant, error) {
	entries, err := sqlrows.Collect(ctx, db, func(g *Grant) []any { return []any{body[Grant]{g, &g.V}} },
		`SELECT body FROM billing_grants WHERE `+where+` ORDER BY seq`, args...)
	if err != nil {
		return nil, fmt.Errorf("reading the grants: %w", err)
	}
	var grants []Grant
	index := map[string]int{}
	for _, e := range entries {
		if i, added := index[e.ID]; added {
			grants[i].RevokedAt = e.RevokedAt
		} else {
			index[e.ID], grants = len(grants), append(grants, e)
		}
	}
	return grants, nil
}

// appendEntry needs the write lock.
func appendEntry(ctx context.Context, tx *sql.Tx, kind audit.Action, g *Grant, at time.Time) error {
	if err := tx.QueryRowContext(ctx, `SELECT coalesce(max(seq), 0) + 1 FROM billing_grants`).Scan(&g.Seq); err != nil {
		return fmt.Errorf("control store: %w", err)
	}
	_, err := tx.ExecContext(ctx, `INSERT INTO billing_grants (seq, id, kind, tenant, body) VALUES ($1, $2, $3, $4, $5)`, g.Seq, g.ID, string(kind), g.Tenant, encode(g))
	if err != nil {
		return fmt.Errorf("storing the grant: %w", err)
	}
	return audit.Add(ctx, tx, audit.Entry{Time: at, Actor: g.Actor, Action: kind, Kind: "balance", ID: g.Tenant, After: []byte(encode(g)), Reason: g.Reason})
}

// LastEntry returns a number that rises whenever a grant is added or taken back.
func (b *Balances) LastEntry(ctx context.Context) (seq int64, err error) {
	if err := b.ledger.db.QueryRowContext(ctx, `SELECT coalesce(max(seq), 0) FROM billing_grants`).Scan(&seq); err != nil {
		return 0, fmt.Errorf("control store: %w", err)
	}
	return seq, nil
}

// GrantRequest asks for a grant. ID is the caller's own, and makes a retry safe.
type GrantRequest struct {
	ID, Tenant, Amount, Currency string
	// Expires is empty, a date in the tenant's time zone, or an RFC 3339 time.
	Expires       string
	Reason, Actor string
}

// Add stores a grant, or returns the one that has req.ID already. It is [ErrConflict] if that one has other terms.
func (b *Balances) Add(ctx context.Context, req GrantRequest) (g Grant, added bool, err error) {
	config, err := b.configNow(ctx)
	if err != nil {
		return g, false, err
	}
	if g, err = req.grant(config, false); err != nil {
		return g, false, err
	}
	err = withWriteLock(ctx, b.ledger.db, func(tx *sql.Tx, _ *lastIDs) error {
		if added, err = b.admit(ctx, tx, config, &g); !added {
			return err
		}
		return appendEntry(ctx, tx, entryGrant, &g, g.AddedAt)
	})
	if err != nil {
		return Grant{}, false, err
	}
	b.changed(ctx, g.Tenant)
	return g, added, nil
}

// Try is a dry run of [Balances.Add], which needs no id.
func (b *Balances) Try(ctx context.Context, req GrantRequest) (g Grant, effect *Effect, err error) {
	config, err := b.ledger.configHistory(ctx)
	if err != nil {
		return g, nil, err
	}
	if g, err = req.grant(config, true); err != nil {
		return g, nil, err
	}
	if isNew, err := b.admit(ctx, b.ledger.db, config, &g); !isNew {
		return g, &Effect{Tenant: g.Tenant, Figures: []Figure{}, Repeated: true}, err
	}
	supposed := g
	supposed.ID, supposed.Seq = cmp.Or(g.ID, "(new)"), math.MaxInt64
	effect, err = b.ledger.effect(ctx, g.Tenant, config, supposition{grant: &supposed})
	return g, effect, err
}

// admit dates a grant that can be added. If it has been added already, g becomes that one.
func (b *Balances) admit(ctx context.Context, db sqlrows.Querier, config *configHistory, g *Grant) (isNew bool, err error) {
	earlier, err := readGrants(ctx, db, `id = $1 OR tenant = $2`, g.ID, g.Tenant)
	if err != nil {
		return false, err
	}
	if i := slices.IndexFunc(earlier, func(e Grant) bool { return e.ID == g.ID }); i >= 0 {
		err = g.checkRepeats(&earlier[i])
		*g = earlier[i]
		return false, err
	}
	g.AddedAt, err = instant(b.ledger.opts.Now().UnixMicro()), g.checkNew(config, earlier)
	return err == nil, err
}

// changed only logs a failure, since the ledger has the change and the keeper's loop will find it.
func (b *Balances) changed(ctx context.Context, tenant string) {
	if b.Changed == nil {
		return
	}
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	if err := b.Changed(ctx, tenant); err != nil {
		b.ledger.opts.Logger.Warn("a balance has changed, and gateways will learn of it late", "tenant", tenant, "error", err)
	}
}

func unknownTenant(tenant string) error {
	return fmt.Errorf("tenant %.80q: %w; only a tenant that the configuration lists has a balance", tenant, ErrNotFound)
}

func (req *GrantRequest) grant(config *configHistory, dryRun bool) (g Grant, err error) {
	g = Grant{V: formatVersion, ID: req.ID, Tenant: req.Tenant, Currency: strings.ToUpper(req.Currency), Reason: req.Reason, Actor: req.Actor}
	_, isCurrency := price.MinorUnits(g.Currency)
	amount, err := ReadAmount(req.Amount, g.Currency)
	switch {
	case !rules.IsName(req.ID) && (req.ID != "" || !dryRun):
		return g, fmt.Errorf("%w: a grant needs an id of 1 to 256 bytes of printable text, such as a payment's number", ErrInvalid)
	case !isCurrency:
		return g, fmt.Errorf("%w: %.40q is not an ISO 4217 currency, such as USD", ErrInvalid, req.Currency)
	case err != nil:
		return g, fmt.Errorf("%w: %w", ErrInvalid, err)
	case !isReason(req.Reason):
		return g, errBadReason
	case config.tenants[req.Tenant].latest() == nil:
		return g, unknownTenant(req.Tenant)
	}
	if g.Amount = amount.Quantity(); g.Amount.IsZero() || price.OfTicks(price.Ticks(schemas.Quantity{Fraction: g.Amount.Fraction})).Fraction != g.Amount.Fraction {
		return g, fmt.Errorf("%w: a grant needs an amount above 0, with at most 8 decimals", ErrInvalid)
	}
	if req.Expires != "" {
		g.ExpiresAt, err = parseExpiry(req.Expires, config.tenants[req.Tenant].latest().Timezone)
	}
	return g, err
}

var errBadReason = fmt.Errorf("%w: a reason is at most %d bytes of text", ErrInvalid, maxReasonBytes)

func parseExpiry(text, zone string) (time.Time, error) {
	location, err := time.LoadLocation(zone)
	if err != nil {
		return time.Time{}, err
	}
	var date civil.Date
	t, err := time.Parse(time.RFC3339Nano, text)
	if date.UnmarshalText([]byte(text)) == nil {
		t, err = date.Midnight(location), nil
	}
	if err != nil || t.UnixMicro() <= 0 || t.UnixMicro() >= schemas.MaxTimeUS {
		return t, fmt.Errorf("%w: %.40q is not an expiry from 1970 to 2099; write a date such as 2027-03-15, or a time such as 2027-03-15T12:00:00Z", ErrInvalid, text)
	}
	return instant(t.UnixMicro()), nil
}

// checkRepeats makes sure that g asks for what an earlier grant of its id has.
func (g *Grant) checkRepeats(e *Grant) error {
	if e.Tenant == g.Tenant && e.Currency == g.Currency && e.Amount == g.Amount && e.ExpiresAt.Equal(g.ExpiresAt) {
		return nil
	}
	expiry := "never expires"
	if !e.ExpiresAt.IsZero() {
		expiry = "expires at " + e.ExpiresAt.Format(time.RFC3339Nano)
	}
	return fmt.Errorf("%w: id %q is that of a grant of %s %s to %q, which %s; another grant needs another id",
		ErrConflict, e.ID, price.FormatExact(e.Amount, e.Currency), e.Currency, e.Tenant, expiry)
}

// checkNew holds a new grant against its tenant's prices and earlier grants.
func (g *Grant) checkNew(config *configHistory, earlier []Grant) error {
	versions := config.tenants[g.Tenant]
	if versions[len(versions)-1].value == nil {
		return unknownTenant(g.Tenant)
	}
	if used := config.currencies(g.Tenant); len(used) > 0 && !slices.Contains(used, g.Currency) {
		return fmt.Errorf("%w: tenant %q is priced in %s, so a grant in %s would pay for nothing", ErrInvalid, g.Tenant, strings.Join(used, " and "), g.Currency)
	}
	total, most := g.Amount, price.OfTicks(price.MaxTicks)
	for _, e := range earlier {
		if e.Currency == g.Currency {
			total = total.Plus(e.Amount)
		}
	}
	if total.Compare(most) > 0 {
		return fmt.Errorf("%w: all of a tenant's grants in one currency can come to at most %s", ErrInvalid, most)
	}
	return nil
}

// currencies lists those of every price of the plans that a tenant now lists.
func (h *configHistory) currencies(tenant string) []string {
	used := map[string]bool{}
	for _, dated := range h.tenants[tenant].latest().Plan {
		if plan := h.plans[dated.Plan].latest(); plan != nil {
			for _, p := range plan.Price {
				used[p.Currency] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(used))
}

// RevokeRequest asks for the unused part of a grant to be taken back.
type RevokeRequest struct {
	ID, Tenant, Reason, Actor string
	// Wait bounds how long gateways get to stop, and to deliver their records.
	Wait time.Duration
	// DryRun stores nothing, and does not wait.
	DryRun bool
}

// Revocation is a grant that was taken back.
type Revocation struct {
	Grant GrantSummary `json:"grant"`
	// Complete says that gateways had time to stop, and that the books have all their records up to then.
	Complete bool    `json:"complete" doc:"Whether every gateway's records had arrived. Late ones, and requests that were in flight, can still lower the amount."`
	Effect   *Effect `json:"effect,omitempty" doc:"Only in a dry run."`
}

// recallTime is how long gateways that can be reached take to hand back what they had leased of a balance.
const recallTime = 2 * time.Second

// Revoke ends a grant now, unless that has been done, and says how much of it was unused. It is [ErrConflict] if the grant has expired.
func (b *Balances) Revoke(ctx context.Context, req RevokeRequest) (r Revocation, err error) {
	if req.DryRun {
		return b.tryRevoke(ctx, req)
	}
	var g Grant
	err = withWriteLock(ctx, b.ledger.db, func(tx *sql.Tx, _ *lastIDs) (err error) {
		var isNew bool
		if g, isNew, err = b.revoked(ctx, tx, req); !isNew {
			return err
		}
		return appendEntry(ctx, tx, entryRevoke, &g, g.RevokedAt)
	})
	if err != nil {
		return r, err
	}
	b.changed(ctx, g.Tenant)
	if r.Complete, err = b.awaitRecall(ctx, g.RevokedAt, req.Wait); err == nil {
		r.Grant, err = b.summaryOf(ctx, &g)
	}
	if err != nil {
		return r, fmt.Errorf("grant %q has been taken back, but its unused part could not be read; ask again: %w", g.ID, err)
	}
	return r, nil
}

// revoked returns the grant as it is once it has been taken back. isNew is false if that was done earlier.
func (b *Balances) revoked(ctx context.Context, db sqlrows.Querier, req RevokeRequest) (g Grant, isNew bool, err error) {
	noGrant := fmt.Errorf("grant %.80q of tenant %.80q: %w", req.ID, req.Tenant, ErrNotFound)
	if !rules.IsName(req.ID) || !rules.IsName(req.Tenant) {
		return g, false, noGrant
	} else if !isReason(req.Reason) {
		return g, false, errBadReason
	}
	found, err := readGrants(ctx, db, `id = $1 AND tenant = $2`, req.ID, req.Tenant)
	if len(found) == 0 {
		return g, false, cmp.Or(err, noGrant)
	}
	if g = found[0]; !g.RevokedAt.IsZero() {
		return g, false, nil
	}
	g.RevokedAt, g.Reason, g.Actor = instant(max(b.ledger.opts.Now().UnixMicro(), g.AddedAt.UnixMicro())), req.Reason, req.Actor
	if g.expiryUS() <= g.EndUS() {
		return g, false, fmt.Errorf("%w: grant %q expired at %s, so there is nothing to take back", ErrConflict, g.ID, g.ExpiresAt.Format(time.RFC3339))
	}
	return g, true, nil
}

func (b *Balances) tryRevoke(ctx context.Context, req RevokeRequest) (r Revocation, err error) {
	l := b.ledger
	g, isNew, err := b.revoked(ctx, l.db, req)
	if err != nil {
		return r, err
	}
	config, err := l.configHistory(ctx)
	if err != nil {
		return r, err
	}
	r.Effect = &Effect{Tenant: g.Tenant, Figures: []Figure{}, Repeated: true}
	if isNew {
		if r.Effect, err = l.effect(ctx, g.Tenant, config, supposition{grant: &g}); err != nil {
			return r, err
		}
	}
	if r.Effect.Unknown != "" { // a grant can be taken back while its usage cannot be read
		r.Grant = GrantSummary{ID: g.ID, Tenant: g.Tenant, Currency: g.Currency, Amount: price.FormatExact(g.Amount, g.Currency), AddedAt: g.AddedAt}
		return r, nil
	}
	r.Grant, err = l.supposing(supposition{config: config, grant: &g}).Balances.summaryOf(ctx, &g)
	return r, err
}

// awaitRecall reports whether gateways have had time to stop drawing on a grant, and their records are proven.
func (b *Balances) awaitRecall(ctx context.Context, revokedAt time.Time, wait time.Duration) (bool, error) {
	stopped := revokedAt.Add(recallTime)
	pause := min(max(stopped.Sub(b.ledger.opts.Now()), 0), recallTime)
	if pause > wait {
		return false, nil
	}
	if pause > 0 && !loop.Pause(ctx, pause, nil) {
		return false, ctx.Err()
	}
	proof, err := b.ledger.prover.Prove(ctx, books.Range{FromUS: revokedAt.UnixMicro() - 1, ToUS: stopped.UnixMicro()}, wait-pause)
	return proof.Complete, err
}
