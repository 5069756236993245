package signin

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"database/sql"
	"encoding/base64"
	"errors"
	"fmt"
	"time"
)

const formPoll = 50 * time.Millisecond

// Once calls do the first time that a session sends a form, and returns that call's answer every time,
// in any process. A repeat waits for the first call to end. If do fails, the form can be sent again.
//
// An answer may hold a new API key, so it is encrypted with the session's secret, which the store does not have.
func (s *Store) Once(ctx context.Context, session, form string, now time.Time, do func() ([]byte, error)) ([]byte, error) {
	id, key := digest([]byte("id\x00"+session+form)), sha256.Sum256([]byte("key\x00"+session+form))
	block, _ := aes.NewCipher(key[:])             // the key has a valid length
	box, _ := cipher.NewGCMWithRandomNonce(block) // and the block is AES
	for {
		first, err := s.claimForm(ctx, id, now)
		if err != nil {
			return nil, fmt.Errorf("record a form: %w", err)
		}
		if first {
			return s.answerForm(context.WithoutCancel(ctx), id, box, do)
		}
		var stored string
		err = s.db.QueryRowContext(ctx, `SELECT answer FROM signin_forms WHERE sha256 = $1`, id).Scan(&stored)
		if err != nil && !errors.Is(err, sql.ErrNoRows) {
			return nil, fmt.Errorf("read a form's answer: %w", err)
		}
		if stored != "" {
			sealed, _ := base64.StdEncoding.DecodeString(stored) // Open refuses what is damaged
			return box.Open(nil, nil, sealed, nil)
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(formPoll):
		}
	}
}

func (s *Store) claimForm(ctx context.Context, id string, now time.Time) (first bool, _ error) {
	if _, err := s.db.ExecContext(ctx, `DELETE FROM signin_forms WHERE expires_us <= $1`, now.UnixMicro()); err != nil {
		return false, err
	}
	result, err := s.db.ExecContext(ctx, `INSERT INTO signin_forms (sha256, answer, expires_us) VALUES ($1, '', $2) ON CONFLICT DO NOTHING`,
		id, now.Add(SessionLife).UnixMicro())
	if err != nil {
		return false, err
	}
	inserted, err := result.RowsAffected()
	return inserted == 1, err
}

// answerForm returns do's own outcome even if that cannot be stored. The claim then stays, so a repeat still does nothing.
func (s *Store) answerForm(ctx context.Context, id string, box cipher.AEAD, do func() ([]byte, error)) ([]byte, error) {
	answer, err := do()
	if err != nil {
		_, _ = s.db.ExecContext(ctx, `DELETE FROM signin_forms WHERE sha256 = $1`, id)
		return nil, err
	}
	_, _ = s.db.ExecContext(ctx, `UPDATE signin_forms SET answer = $1 WHERE sha256 = $2`, base64.StdEncoding.EncodeToString(box.Seal(nil, nil, answer, nil)), id)
	return answer, nil
}
