package sqlrows

import (
	"database/sql"
	"encoding/json"
	"strings"
	"time"
)

// scanner passes a column's value to a function as a T. It skips NULL.
type scanner[T any] func(T) error

func (set scanner[T]) Scan(value any) error {
	var column sql.Null[T]
	if err := column.Scan(value); err != nil || !column.Valid {
		return err
	}
	return set(column.V)
}

// Bits scans a BIGINT that stores the bits of a uint64.
func Bits(into *uint64) sql.Scanner {
	return scanner[int64](func(n int64) error {
		*into = uint64(n)
		return nil
	})
}

// Time scans microseconds since 1970, as UTC. NULL leaves into as it is.
func Time(into *time.Time) sql.Scanner {
	return scanner[int64](func(us int64) error {
		*into = time.UnixMicro(us).UTC()
		return nil
	})
}

// JSON scans and decodes JSON text. NULL leaves into as it is.
func JSON[T any](into *T) sql.Scanner {
	return scanner[[]byte](func(text []byte) error { return json.Unmarshal(text, into) })
}

// Raw scans JSON text without decoding it. NULL gives nil.
func Raw(into *json.RawMessage) *[]byte { return (*[]byte)(into) }

// NullText binds JSON as text, or none as NULL. Bound as bytes, it would be a blob to SQLite.
func NullText(body json.RawMessage) sql.NullString {
	return sql.NullString{String: string(body), Valid: len(body) > 0}
}

// Text drops what SQLite would store and PostgreSQL refuses: NUL, and bytes that are not UTF-8.
func Text(text string) string {
	return strings.ToValidUTF8(strings.ReplaceAll(text, "\x00", ""), "")
}
