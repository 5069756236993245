package logs

import (
	"context"
	"database/sql"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"slices"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/logs/accesslog"
	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// claimVersion must rise if the same lines and snapshot would ever give other
	// records, since a resumed claim has to repeat them exactly. Version 1 billed
	// 401 and 403, and knew one spelling of each route. It read no forwarded
	// address, no URL without a scheme, and no line after a long hole.
	// Version 2 knew fewer JSON keys, and found no host in CRI's wrapping.
	// Version 3 did not mark the requests that are unbilled only for their status.
	claimVersion     = 4
	chunkLines       = 8192 // in one row of import_prints
	fingerprintBytes = 8
)

// A claim is a range of one file's requests, recorded as one stream. The claims
// of a file that grew form a chain. Files that start alike and then differ
// branch from it, so all claims together form a tree.
//
// A claim and its lines together determine its records, so a resumed import repeats them exactly.
type claim struct {
	number, version uint64
	stream, parent  string // parent is the stream of the range before, or "" at the start of a file
	head            uint32 // the stem of the first line's fingerprint
	digest          string // a hash of the file's lines, up to the end of the range
	first, requests uint64
	openEnded       bool   // the last line had no line ending
	lastBytes       uint64 // the size on the last line, as it was read then
	span            books.Range
	fileName        string
	snapshot        uint64
	node, region    string
	options         storedOptions
	sharesTime      bool // see [accesslog.SharesTime]
	done            bool

	// source is a file of this run that holds the claim's lines, if one does.
	source *accesslog.File
	stored bool
}

const claimColumns = `number, version, stream, parent, head, digest, first_request, requests, open_ended, last_bytes,
	from_us, to_us, file_name, snapshot, node, region, done, zone, tenant_field, key_field, shares_time`

// fields serves for both scanning and binding, in the order of claimColumns.
func (c *claim) fields() []any {
	return []any{&c.number, &c.version, &c.stream, &c.parent, &c.head, &c.digest, &c.first, &c.requests, &c.openEnded, &c.lastBytes,
		&c.span.FromUS, &c.span.ToUS, &c.fileName, &c.snapshot, &c.node, &c.region, &c.done,
		&c.options.zone, &c.options.tenantField, &c.options.keyField, &c.sharesTime}
}

// end is the index in the file of the first request after the claim.
func (c *claim) end() uint64 { return c.first + c.requests }

func (c *claim) asStream() schemas.Stream {
	return schemas.Stream{ID: c.stream, Kind: schemas.Import, Node: c.node, Region: c.region, FromUS: c.span.FromUS, ToUS: c.span.ToUS}
}

func loadClaims(ctx context.Context, db *sql.DB) ([]*claim, error) {
	var claims []*claim
	err := sqlrows.Each(ctx, db, `SELECT `+claimColumns+` FROM import_claims ORDER BY number`, nil, func(rows *sql.Rows) error {
		c := &claim{stored: true}
		if err := rows.Scan(c.fields()...); err != nil {
			return err
		}
		if c.version > claimVersion {
			return fmt.Errorf("the import of %s has version %d, newer than this binary's %d; upgrade tollbook", c.fileName, c.version, claimVersion)
		}
		claims = append(claims, c)
		return nil
	})
	return claims, err
}

var errClaimedMeanwhile = errors.New("another import has claimed lines since this one looked")

// storeClaims stores all of the claims or none. Their numbers follow the last
// that the run saw, so it fails if any claim was made since, for any file.
func storeClaims(ctx context.Context, db *sql.DB, claims []*claim) error {
	if len(claims) == 0 {
		return nil
	}
	// The fingerprints go first and in short writes, so that SQLite's one writer is
	// never held for long. They are keyed by content: a retry finds them there.
	for _, c := range claims {
		if err := c.storeFingerprints(ctx, db); err != nil {
			return err
		}
	}
	return sqlrows.Transact(ctx, db, nil, func(tx *sql.Tx) error {
		for _, c := range claims {
			added, err := sqlrows.Changed(tx.ExecContext(ctx, `INSERT INTO import_claims (`+claimColumns+`)
				VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21)
				ON CONFLICT (number) DO NOTHING`, c.fields()...))
			if err != nil {
				return err
			} else if added == 0 {
				return errClaimedMeanwhile
			}
		}
		return nil
	})
}

func (c *claim) storeFingerprints(ctx context.Context, db *sql.DB) error {
	var (
		prints  []byte
		span    books.Range
		written uint64
	)
	for e, err := range c.source.Entries(ctx, c.first, c.requests) {
		if err != nil {
			return err
		}
		prints, span = binary.LittleEndian.AppendUint64(prints, uint64(e.Fingerprint)), including(span, e.EndUS)
		if written++; written%chunkLines != 0 && written < c.requests {
			continue
		}
		_, err := db.ExecContext(ctx, `INSERT INTO import_prints (digest, chunk, from_us, to_us, prints) VALUES ($1, $2, $3, $4, $5)
			ON CONFLICT (digest, chunk) DO NOTHING`, c.digest, (written-1)/chunkLines, span.FromUS, span.ToUS, prints)
		if err != nil {
			return err
		}
		prints, span = prints[:0], books.Range{}
	}
	return nil
}

func (c *claim) markDone(ctx context.Context, db *sql.DB) error {
	_, err := db.ExecContext(ctx, `UPDATE import_claims SET done = TRUE WHERE stream = $1`, c.stream)
	return err
}

// fingerprints yields those of the claim's lines in order, some at a time. It may
// leave out lines that are outside the window.
func (c *claim) fingerprints(ctx context.Context, db *sql.DB, window books.Range) iter.Seq2[[]accesslog.Fingerprint, error] {
	if !c.stored {
		return fingerprintsOf(c.source.Entries(ctx, c.first, c.requests))
	}
	return func(yield func([]accesslog.Fingerprint, error) bool) {
		var prints []accesslog.Fingerprint
		for chunk := int64(-1); ; {
			var packed []byte
			err := db.QueryRowContext(ctx, `SELECT chunk, prints FROM import_prints
				WHERE digest = $1 AND chunk > $2 AND to_us > $3 AND from_us < $4 ORDER BY chunk LIMIT 1`,
				c.digest, chunk, window.FromUS, window.ToUS).Scan(&chunk, &packed)
			if errors.Is(err, sql.ErrNoRows) {
				return
			}
			prints = prints[:0]
			for b := range slices.Chunk(packed[:len(packed)/fingerprintBytes*fingerprintBytes], fingerprintBytes) {
				prints = append(prints, accesslog.Fingerprint(binary.LittleEndian.Uint64(b)))
			}
			if !yield(prints, err) || err != nil {
				return
			}
		}
	}
}

func fingerprintsOf(entries iter.Seq2[*accesslog.Entry, error]) iter.Seq2[[]accesslog.Fingerprint, error] {
	return func(yield func([]accesslog.Fingerprint, error) bool) {
		var prints []accesslog.Fingerprint
		for e, err := range entries {
			if err != nil {
				yield(nil, err)
				return
			}
			if prints = append(prints, e.Fingerprint); len(prints) == chunkLines {
				if !yield(prints, nil) {
					return
				}
				prints = prints[:0]
			}
		}
		yield(prints, nil)
	}
}

// including returns the smallest range that holds r and a moment. The zero Range is empty.
func including(r books.Range, timeUS int64) books.Range {
	if r.ToUS == 0 {
		r.FromUS = timeUS
	}
	return books.Range{FromUS: min(r.FromUS, timeUS), ToUS: max(r.ToUS, timeUS+1)}
}

// intersect returns the time that two ranges share, if they share any.
func intersect(a, b books.Range) (books.Range, bool) {
	shared := books.Range{FromUS: max(a.FromUS, b.FromUS), ToUS: min(a.ToUS, b.ToUS)}
	return shared, shared.FromUS < shared.ToUS
}
