package proof

import (
	"cmp"
	"context"
	"crypto/sha256"
	"database/sql"
	"errors"
	"fmt"
	"slices"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/sqlrows"
	"github.com/tollbook/tollbook/schemas"
)

// loadSeals returns pending seals by stream, in order.
func loadSeals(ctx context.Context, db sqlrows.Querier, where string, args ...any) (map[string][]*schemas.Seal, error) {
	bodies, err := sqlrows.Collect(ctx, db, func(body *[]byte) []any { return []any{body} }, `
		SELECT body FROM pending_seals LEFT JOIN streams ON id = stream
		WHERE number > coalesce(verified_seal, 0) AND `+where+` ORDER BY stream, number`, args...)
	if err != nil {
		return nil, err
	}
	seals := map[string][]*schemas.Seal{}
	for _, body := range bodies {
		var n schemas.Note
		if err := n.Decode(body); err != nil {
			return nil, fmt.Errorf("reading a stored seal: %w", err)
		}
		seals[n.Stream] = append(seals[n.Stream], n.Seal)
	}
	return seals, nil
}

// unbroken returns the leading seals that follow on from a position without a hole.
func unbroken(at schemas.Verified, seals []*schemas.Seal) []*schemas.Seal {
	for i, seal := range seals {
		if seal.Number != at.Seal+1 || seal.FromSeq != at.Seq+1 {
			return seals[:i]
		}
		if seal.Final {
			return seals[:i+1]
		}
		at = schemas.Verified{Seal: seal.Number, Seq: seal.ToSeq}
	}
	return seals
}

// cell is a set of one stream's records in one quarter hour.
type cell struct {
	schemas.SeqRange
	schemas.Totals
}

func (c cell) plus(o cell) cell {
	if c.FromSeq == 0 {
		return o
	}
	return cell{schemas.SeqRange{FromSeq: min(c.FromSeq, o.FromSeq), ToSeq: max(c.ToSeq, o.ToSeq)}, c.Plus(o.Totals)}
}

type cellKey struct {
	quarterUS int64
	stream    string
}

// loss is requests that a seal says have no record.
type loss struct {
	stream string
	seal   uint64
	cause  Cause
	schemas.SeqRange
	requests uint64
	when     books.Range
}

// moveWatermark takes a seal's watermark, unless this process's clock shows it to be too far ahead.
func (s *StreamState) moveWatermark(seal *schemas.Seal, nowUS int64) {
	watermarkUS := seal.WatermarkUS
	if aheadUS := watermarkUS - nowUS; s.Kind == schemas.Live && !seal.Final && aheadUS > schemas.MaxSkewUS {
		// The node's clock is wrong, and its next records may carry the right time. Staying as far behind
		// as it is ahead allows for the seal's delay, and lets a period close under a clock that is minutes fast.
		watermarkUS = nowUS - aheadUS
	}
	if seal.RewoundFromUS == 0 {
		s.WatermarkUS = max(s.WatermarkUS, watermarkUS)
		return
	}
	s.WatermarkUS, s.FromUS, s.rewoundFromUS = max(watermarkUS, 0), min(s.FromUS, seal.WatermarkUS), max(s.rewoundFromUS, seal.RewoundFromUS)
	for _, q := range seal.Quarters {
		s.FromUS = min(s.FromUS, q.QuarterUS)
	}
}

// advance moves the stream's position over one seal, adds its totals to cells,
// and returns the losses that it declares.
func (s *StreamState) advance(seal *schemas.Seal, cells map[cellKey]cell, nowUS int64) []loss {
	when := books.Range{FromUS: s.WatermarkUS, ToUS: max(s.WatermarkUS, seal.WatermarkUS) + 1}
	if seal.RewoundFromUS != 0 {
		when.FromUS = min(when.FromUS, seal.WatermarkUS)
	}
	if s.ToUS != 0 {
		when = s.span()
	}
	for _, q := range seal.Quarters {
		key := cellKey{q.QuarterUS, s.ID}
		cells[key] = cells[key].plus(cell{q.SeqRange, q.Totals})
	}
	s.Verified = schemas.Verified{Seal: seal.Number, Seq: seal.ToSeq}
	s.moveWatermark(seal, nowUS)
	s.Ended, s.Unclean, s.Torn, s.intact = seal.Final, seal.Unclean, seal.Torn, seal.Intact
	s.Unrecorded += seal.Unrecorded
	s.Refused += seal.Refused
	s.Unknown += seal.Unknown

	var losses []loss
	for _, seqs := range seal.Damaged {
		losses = append(losses, loss{s.ID, seal.Number, Damaged, seqs, seqs.ToSeq - seqs.FromSeq + 1, when})
	}
	if seal.Unrecorded > 0 {
		losses = append(losses, loss{s.ID, seal.Number, Unrecorded, schemas.SeqRange{}, seal.Unrecorded, when})
	}
	return losses
}

// errMoved says that another process advanced a stream first.
var errMoved = errors.New("the stream moved on meanwhile; try again")

// accept moves a stream's stored position over seals, and folds them into the
// per-quarter totals that proofs start from.
func (v *Verifier) accept(ctx context.Context, tx *sql.Tx, s *StreamState, seals []*schemas.Seal) error {
	before := s.Verified.Seal
	cells := map[cellKey]cell{}
	var losses []loss
	var refusals []schemas.RefusalCount
	for _, seal := range seals {
		if !s.Ended {
			losses, refusals = append(losses, s.advance(seal, cells, v.now().UnixMicro())...), append(refusals, seal.Refusals...)
		}
	}
	moved, err := sqlrows.Changed(tx.ExecContext(ctx, `
		UPDATE streams SET verified_seal = $3, verified_seq = $4, watermark_us = $5, ended = $6, unclean = $7, torn = $8,
			unrecorded = $9, refused = $10, unknown = $11, intact = $12, from_us = $13, rewound_from_us = $14
		WHERE id = $1 AND verified_seal = $2`,
		s.ID, before, s.Verified.Seal, s.Verified.Seq, s.WatermarkUS, s.Ended, s.Unclean, s.Torn, s.Unrecorded, s.Refused, s.Unknown,
		s.intact, s.FromUS, s.rewoundFromUS))
	if err != nil || moved == 0 {
		return cmp.Or(err, errMoved)
	}
	if _, err := tx.ExecContext(ctx, `DELETE FROM pending_seals WHERE stream = $1 AND (number <= $2 OR $3)`, s.ID, s.Verified.Seal, s.Ended); err != nil {
		return err
	}
	for _, l := range losses {
		_, err := tx.ExecContext(ctx, `INSERT INTO losses (stream, seal, cause, from_seq, to_seq, requests, from_us, to_us)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8)`,
			l.stream, l.seal, l.cause, l.FromSeq, l.ToSeq, l.requests, l.when.FromUS, l.when.ToUS)
		if err != nil {
			return err
		}
	}
	if err := addCounted(ctx, tx, s.ID, refusals); err != nil {
		return err
	}
	return v.addCells(ctx, tx, s.ID, cells)
}

func (v *Verifier) addCells(ctx context.Context, tx *sql.Tx, stream string, cells map[cellKey]cell) error {
	if len(cells) == 0 {
		return nil
	}
	var quarters []int64
	for key := range cells {
		quarters = append(quarters, key.quarterUS)
	}
	// A consumer that died between its insert and its mark leaves records that
	// no rollup holds, and once they are verified nothing will resend them.
	frozen, err := v.markChanged(ctx, tx, quarters)
	if err != nil {
		return err
	}
	stored, err := loadCells(ctx, tx, `stream = $1 AND quarter_us BETWEEN $2 AND $3`, stream, slices.Min(quarters), slices.Max(quarters))
	if err != nil {
		return err
	}
	for key, c := range cells {
		if frozen[books.DayOf(key.quarterUS)] {
			continue
		}
		c = stored[key].plus(c)
		_, err := tx.ExecContext(ctx, `
			INSERT INTO sealed_quarters (quarter_us, stream, from_seq, to_seq, records, units, bytes, hash)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
			ON CONFLICT (quarter_us, stream) DO UPDATE SET from_seq = $3, to_seq = $4, records = $5, units = $6, bytes = $7, hash = $8`,
			key.quarterUS, stream, c.FromSeq, c.ToSeq, int64(c.Count), int64(c.Units), int64(c.Bytes), int64(c.Hash))
		if err != nil {
			return err
		}
	}
	return nil
}

func cellsIn(ctx context.Context, db sqlrows.Querier, r books.Range) (map[cellKey]cell, error) {
	return loadCells(ctx, db, `quarter_us >= $1 AND quarter_us < $2`, r.FromUS, r.ToUS)
}

func loadCells(ctx context.Context, db sqlrows.Querier, where string, args ...any) (map[cellKey]cell, error) {
	type row struct {
		key cellKey
		cell
	}
	rows, err := sqlrows.Collect(ctx, db, func(r *row) []any {
		return []any{&r.key.quarterUS, &r.key.stream, &r.FromSeq, &r.ToSeq, sqlrows.Bits(&r.Count), sqlrows.Bits(&r.Units), sqlrows.Bits(&r.Bytes), sqlrows.Bits(&r.Hash)}
	}, `SELECT quarter_us, stream, from_seq, to_seq, records, units, bytes, hash FROM sealed_quarters WHERE `+where, args...)
	cells := make(map[cellKey]cell, len(rows))
	for _, r := range rows {
		cells[r.key] = r.cell
	}
	return cells, err
}

// addCounted stores the counted refusals of seals. tx also verifies those seals, so each is added once.
func addCounted(ctx context.Context, tx *sql.Tx, stream string, counts []schemas.RefusalCount) error {
	for _, c := range counts {
		args := []any{schemas.QuarterOf(c.FirstUS), stream, fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%#v", c.RefusalKey)))}
		for _, text := range []string{c.Tenant, c.Application, c.Credential, c.Plan, string(c.Tier), c.Service, c.API, string(c.Verdict), string(c.Scope), c.Policy} {
			args = append(args, sqlrows.Text(text))
		}
		_, err := tx.ExecContext(ctx, `
			INSERT INTO counted_refusals AS c (quarter_us, stream, id, tenant, application, credential, plan, tier, service, api,
				verdict, scope, policy, status, requests, first_us, last_us)
			VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)
			ON CONFLICT (quarter_us, stream, id) DO UPDATE SET requests = c.requests + $15, last_us = CASE WHEN c.last_us > $17 THEN c.last_us ELSE $17 END`,
			append(args, int64(c.Status), int64(c.Requests), c.FirstUS, c.LastUS)...)
		if err != nil {
			return fmt.Errorf("storing counted refusals: %w", err)
		}
	}
	return nil
}
