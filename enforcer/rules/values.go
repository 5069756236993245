package rules

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"time"
	_ "time/tzdata" // ceilings must turn over on machines with no zone files
)

const day = 24 * time.Hour

// Duration is a [time.Duration] whose text may start with days, as in 120d or 1d12h.
type Duration time.Duration

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Duration) UnmarshalText(text []byte) error {
	days, rest, hasDays := strings.Cut(string(text), "d")
	if !hasDays {
		days, rest = "0", days
	} else if rest == "" {
		rest = "0"
	}
	n, daysErr := strconv.ParseUint(days, 10, 16)
	part, restErr := time.ParseDuration(rest)
	whole := time.Duration(n) * day
	if daysErr != nil || restErr != nil || part < 0 || part > math.MaxInt64-whole {
		return fmt.Errorf("%.40q is not a duration; write a number and a unit, such as 500ms, 30s, 10m, 1h or 120d", text)
	}
	*d = Duration(whole + part)
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (d Duration) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// String writes the duration in the largest unit that divides it.
func (d Duration) String() string {
	switch t := time.Duration(d); {
	case t <= 0 || t%time.Minute != 0:
		return t.String()
	case t%day == 0:
		return fmt.Sprintf("%dd", t/day)
	case t%time.Hour == 0:
		return fmt.Sprintf("%dh", t/time.Hour)
	default:
		return fmt.Sprintf("%dm", t/time.Minute)
	}
}

// Per is the period of a limit: a duration for a rate, and [Hour], [Day] or [Month] for a ceiling.
type Per string

// The calendar periods.
const (
	Hour  Per = "hour"
	Day   Per = "day"
	Month Per = "month"
)

// Duration returns the period of a rate, and false if p is not one.
func (p Per) Duration() (time.Duration, bool) {
	switch p {
	case "second":
		return time.Second, true
	case "minute":
		return time.Minute, true
	case Hour:
		return time.Hour, true
	case Day:
		return day, true
	}
	var d Duration
	err := d.UnmarshalText([]byte(p))
	return time.Duration(d), err == nil
}

// Bounds returns the calendar hour, day or month of zone that holds t.
func (p Per) Bounds(t time.Time, zone *time.Location) (from, to time.Time) {
	t = t.In(zone)
	y, m, d := t.Date()
	switch p {
	case Hour:
		// Counting back from t keeps apart the two hours that share a name when clocks go back.
		from = t.Add(-time.Duration(t.Minute()*60+t.Second())*time.Second - time.Duration(t.Nanosecond()))
		return from, from.Add(time.Hour)
	case Day:
		return Date{y, m, d}.Midnight(zone), Date{y, m, d + 1}.Midnight(zone)
	default:
		return Date{y, m, 1}.Midnight(zone), Date{y, m + 1, 1}.Midnight(zone)
	}
}

// Date is a day of the calendar, in no time zone. The zero Date is no date.
type Date struct {
	Year  int
	Month time.Month
	Day   int
}

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Date) UnmarshalText(text []byte) error {
	t, err := time.Parse(time.DateOnly, string(text))
	if err != nil {
		return fmt.Errorf("%.40q is not a date; write year, month and day, such as 2026-03-15", text)
	}
	d.Year, d.Month, d.Day = t.Date()
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (d Date) MarshalText() ([]byte, error) { return []byte(d.String()), nil }

// String writes the date as 2026-03-15.
func (d Date) String() string { return fmt.Sprintf("%04d-%02d-%02d", d.Year, d.Month, d.Day) }

// IsZero reports whether there is no date.
func (d Date) IsZero() bool { return d == Date{} }

func (d Date) before(e Date) bool { return d.Midnight(time.UTC).Before(e.Midnight(time.UTC)) }

// Midnight returns the first instant of the day in zone, also where a change
// of clocks skips midnight or repeats it.
func (d Date) Midnight(zone *time.Location) time.Time {
	t := time.Date(d.Year, d.Month, d.Day, 0, 0, 0, 0, zone)
	start, end := t.ZoneBounds()
	if t.Hour() > 12 { // skipped, and time.Date chose the evening before
		return end
	}
	if before := start.Add(-time.Second); !start.IsZero() && t.Sub(start) < day && before.Day() == t.Day() {
		_, earlier := before.Zone()
		_, later := t.Zone()
		return t.Add(time.Duration(later-earlier) * time.Second) // repeated, and time.Date chose the second
	}
	return t
}

// Decimal is an amount of money as text, so that it never passes through a float.
type Decimal string

var decimalText = regexp.MustCompile(`^[0-9]{1,18}(\.[0-9]{1,18})?$`)

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Decimal) UnmarshalText(text []byte) error {
	if !decimalText.Match(text) {
		return fmt.Errorf(`%.40q is not an amount; write up to 18 digits on each side of a point, such as "49.00"`, text)
	}
	*d = Decimal(text)
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (d Decimal) MarshalText() ([]byte, error) { return []byte(d), nil }

// CIDR is a network. Its text may be one address, which stands for itself.
type CIDR struct{ netip.Prefix }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (c *CIDR) UnmarshalText(text []byte) error {
	p, err := netip.ParsePrefix(string(text))
	if addr, addrErr := netip.ParseAddr(string(text)); addrErr == nil {
		p, err = addr.Prefix(addr.BitLen())
	}
	if err != nil {
		return fmt.Errorf("%.60q is not a network; write one such as 198.18.7.0/24 or 2001:db8::/32, or one address", text)
	}
	if p != p.Masked() {
		return fmt.Errorf("%s has bits set past its length; write %s for the network or %s for the one address", p, p.Masked(), p.Addr())
	}
	if p.Addr().Is4In6() {
		p = netip.PrefixFrom(p.Addr().Unmap(), p.Bits()-96)
	}
	c.Prefix = p
	return nil
}

// List is a list that may be written as its only element.
type List[T any] []T

// UnmarshalJSON implements [json.Unmarshaler].
func (l *List[T]) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte("[")) || string(data) == "null" {
		return decodeStrictly(data, (*[]T)(l))
	}
	*l = make(List[T], 1)
	return decodeStrictly(data, &(*l)[0])
}

// PlanList is a tenant's plans, oldest first. One plan may be written as its name.
type PlanList []DatedPlan

// UnmarshalJSON implements [json.Unmarshaler].
func (l *PlanList) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		*l = make(PlanList, 1)
		return json.Unmarshal(data, &(*l)[0].Plan)
	}
	return (*List[DatedPlan])(l).UnmarshalJSON(data)
}

// decodeStrictly refuses unknown keys: one from a newer version may be a limit
// that would otherwise go unenforced without a word.
func decodeStrictly[T any](data []byte, into *T) error {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(into); err != nil {
		return err
	}
	if len(bytes.TrimSpace(data[dec.InputOffset():])) > 0 {
		return errors.New("text follows the JSON value")
	}
	return nil
}
