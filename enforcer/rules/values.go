package rules

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/internal/strictjson"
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
	// Always is the one period of a balance. No configuration may name it.
	Always Per = "always"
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

// PlanList is a tenant's plans, oldest first. One plan may be written as its name.
type PlanList []DatedPlan

// UnmarshalJSON implements [json.Unmarshaler].
func (l *PlanList) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte(`"`)) {
		*l = make(PlanList, 1)
		return json.Unmarshal(data, &(*l)[0].Plan)
	}
	return (*strictjson.List[DatedPlan])(l).UnmarshalJSON(data)
}
