package accesslog

import (
	"net/netip"
	"strings"
)

// setClient reads a client, or a list of hops separated by commas, and reports
// whether the last hop could be an address or a host name.
func (e *Entry) setClient(logged string) (ok bool) {
	comma := strings.LastIndexByte(logged, ',')
	if comma < 0 {
		e.Client, ok = clientOf(logged)
		return ok
	}
	// "$http_x_forwarded_for, $remote_addr" starts with "-" if no header was sent.
	if earlier := strings.Trim(logged[:comma], "\" \t"); earlier != "" && earlier != "-" {
		e.Forwarded = earlier
		e.Flags |= ClientList
	}
	e.Client, ok = clientOf(strings.Trim(logged[comma+1:], "\" \t"))
	return ok
}

// cutHops takes the fields of the common format up to the client's, and splits
// off the last field with all that commas join to it.
func cutHops(fields string) (before, hops string) {
	for before = fields; ; {
		start := strings.LastIndexAny(before, " \t") + 1
		before, hops = strings.TrimRight(fields[:start], " \t"), fields[start:]
		if before == "" || !strings.HasSuffix(before, ",") && !strings.HasPrefix(hops, ",") {
			return before, hops
		}
	}
}

// forwardedField returns X-Forwarded-For from what follows the size in nginx's
// default format: "referrer" "agent" "forwarded". Other formats have other values
// there, so it must end in an address with no port, as $upstream_addr never does.
// Found says that the line has a third field, whatever it holds.
func forwardedField(rest string) (forwarded string, found bool) {
	var field string
	for range 3 {
		var ok bool
		if field, rest, ok = cutQuoted(rest); !ok {
			return "", false
		}
	}
	last := trim(field[strings.LastIndexByte(field, ',')+1:])
	if last == "-" { // the usual case, which ParseAddr would allocate an error for
		return "", true
	}
	if _, err := netip.ParseAddr(last); err != nil {
		return "", true
	}
	return field, true
}

// cutQuoted returns the quoted field that s starts with, and s from the next field on.
func cutQuoted(s string) (field, rest string, ok bool) {
	if !strings.HasPrefix(s, `"`) {
		return "", "", false
	}
	for from := 1; ; {
		i := strings.IndexByte(s[from:], '"')
		if i < 0 {
			return "", "", false
		}
		if from += i + 1; !endsInEscape(s[:from-1]) {
			return s[1 : from-1], skipBlanks(s[from:]), true
		}
	}
}
