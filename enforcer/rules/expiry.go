package rules

import (
	"fmt"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/civil"
)

// Expiry is when a key stops working: an exact time, or the midnight that starts a date
// in its tenant's time zone. The zero Expiry is never.
type Expiry struct {
	date civil.Date
	time time.Time
}

// ExpiryAt returns the expiry at an exact time, to the microsecond.
func ExpiryAt(t time.Time) Expiry { return Expiry{time: t.Truncate(time.Microsecond).UTC()} }

// IsZero reports whether the key never expires.
func (e Expiry) IsZero() bool { return e.date.IsZero() && e.time.IsZero() }

// In returns the first instant at which the key is refused, for a tenant in this zone.
func (e Expiry) In(zone *time.Location) time.Time {
	if e.date.IsZero() {
		return e.time
	}
	return e.date.Midnight(zone)
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (e *Expiry) UnmarshalText(text []byte) error {
	var date civil.Date
	if date.UnmarshalText(text) == nil {
		*e = Expiry{date: date}
		return nil
	}
	// The years keep out a time that would read as never, and one that cannot be written back in UTC.
	t, err := time.Parse(time.RFC3339, strings.ToUpper(strings.Replace(string(text), " ", "T", 1)))
	if year := t.UTC().Year(); err != nil || year < 1970 || year > 9999 {
		return fmt.Errorf("%.40q is not an expiry; write a date such as 2027-03-15, or a time with its zone such as 2027-03-15T12:00:00Z", text)
	}
	*e = ExpiryAt(t)
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (e Expiry) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// String writes the date, or the time in UTC, or nothing for never.
func (e Expiry) String() string {
	switch {
	case e.IsZero():
		return ""
	case e.date.IsZero():
		return e.time.Format(time.RFC3339Nano)
	}
	return e.date.String()
}
