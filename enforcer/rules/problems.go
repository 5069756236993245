package rules

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// Problem is one thing wrong with a configuration.
type Problem struct {
	// Path leads to the value by keys and list indexes (from 0). It has an index
	// even where a list was written as one element, and may end in a missing key.
	Path    []string `json:"path"`
	Message string   `json:"message"`
	// Missing says that something is absent which another file, or the API, could supply.
	Missing bool `json:"-"`
}

// String writes the path, with dots, and the message.
func (p Problem) String() string {
	if len(p.Path) == 0 {
		return p.Message
	}
	return fmt.Sprintf("%s: %s", strings.Join(p.Path, "."), p.Message)
}

// Problems is the error of a configuration that is not valid. It lists at most 100.
type Problems []Problem

const maxProblems = 100

func (ps Problems) orNil() error {
	if len(ps) == 0 {
		return nil
	}
	return ps
}

// Error gives one problem a line.
func (ps Problems) Error() string {
	lines := make([]string, len(ps))
	for i, p := range ps {
		lines[i] = p.String()
	}
	return strings.Join(lines, "\n")
}

// place is a path in a configuration, and collects what is wrong there.
type place struct {
	problems *Problems
	path     []string
}

func (p place) at(keys ...string) place { return place{p.problems, slices.Concat(p.path, keys)} }

func (p place) index(i int) place { return p.at(strconv.Itoa(i)) }

func (p place) failf(format string, args ...any) {
	if len(*p.problems) < maxProblems {
		*p.problems = append(*p.problems, Problem{Path: p.path, Message: fmt.Sprintf(format, args...)})
	}
}

// missingf is failf for a [Problem] that is Missing.
func (p place) missingf(format string, args ...any) {
	if len(*p.problems) < maxProblems {
		*p.problems = append(*p.problems, Problem{p.path, fmt.Sprintf(format, args...), true})
	}
}

func (p place) name(name string) {
	switch {
	case !isText(name):
		p.failf("%.40q cannot be a name; use 1 to %d bytes of printable text", name, maxNameBytes)
	case name == Each:
		p.failf(`"*" means "each" in a rule's scope; choose another name`)
	}
}

// ownMeter keeps the names of a gateway's own meters from being used for others.
func (p place) ownMeter(name string) {
	if schemas.IsGateMeter(name) {
		p.failf(`names that start with "gate:" are reserved; choose another`)
	}
}

// policy checks a name that goes into the RateLimit header fields.
func (p place) policy(name string) {
	p.name(name)
	if strings.ContainsFunc(name, func(r rune) bool { return r > unicode.MaxASCII }) {
		p.failf("%.40q is sent in response headers; use printable ASCII only", name)
	}
	if name == routeSlots || name == FirstReportPolicy || name == OwnCapPolicy || name == BalancePolicy {
		p.failf("%q names one of tollbook's own limits in responses; choose another", name)
	}
	if strings.HasPrefix(name, OverflowPrefix) {
		p.failf("names that start with %q are reserved; choose another", OverflowPrefix)
	}
}

func (p place) amount(n int64) {
	if n < 0 || n > maxAmount {
		p.failf("%d is out of range; use a positive whole number of at most 15 digits", n)
	}
}

func (p place) money(amount price.Decimal) {
	if ticks := price.Ticks(amount.Quantity()); ticks == 0 || ticks > price.MaxTicks {
		p.failf(`%s is out of range; use an amount above 0 and up to 5000000000, such as "500.00"`, amount)
	}
}

var token = regexp.MustCompile("^[-!#$%&'*+.^_`|~0-9A-Za-z]{1,256}$")

func (p place) header(name string) {
	if !token.MatchString(name) {
		p.failf("%.40q is not a header name; write one such as X-Tenant", name)
	}
}

func (p place) period(per Per) time.Duration {
	d, ok := per.Duration()
	if !ok || d < time.Millisecond || d > maxPer || d%time.Microsecond != 0 {
		p.failf("a rate needs a period from 1ms to 366d, such as 1s, 10m or 1h, not %.40q; for a calendar month use ceiling", per)
		return 0
	}
	return d
}

// oneOf accepts an allowed value, or none.
func oneOf[T ~string](p place, value T, allowed ...T) {
	if value == "" || slices.Contains(allowed, value) {
		return
	}
	words := make([]string, len(allowed))
	for i, a := range allowed {
		words[i] = string(a)
	}
	p.failf("%.40q is not allowed; use one of %s", value, strings.Join(words, ", "))
}
