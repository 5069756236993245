package accesslog

import (
	"net/netip"
	"strings"
)

const maxClientBytes = 255 // a DNS name's limit

// setRequestLine reads "METHOD target PROTOCOL". The protocol may be missing
// and the target may hold spaces. Anything else, such as "-" or a TLS handshake
// sent to a plain port, is still a request, with no method and no path.
func (e *Entry) setRequestLine(request string) {
	method, target, ok := cutByte(request, ' ')
	if !ok || !isMethod(method) {
		return
	}
	if i := strings.LastIndexByte(target, ' '); i >= 0 && strings.HasPrefix(target[i+1:], "HTTP/") {
		target = target[:i]
	}
	e.Method = method
	e.setTarget(trim(target), false)
}

func isMethod(s string) bool {
	for i := range len(s) {
		if c := s[i]; !isLetter(c) && c != '-' && c != '_' {
			return false
		}
	}
	return s != "" && isLetter(s[0])
}

// setTarget keeps a request target's path, and its host if it has one. isURL says
// that the log calls it a URL, so that it starts with a host unless it starts with a slash.
func (e *Entry) setTarget(target string, isURL bool) {
	target, _, _ = cutByte(target, '?')
	if strings.HasPrefix(target, "/") {
		e.Path = target
		return
	}
	if _, rest, ok := strings.Cut(target, "://"); ok {
		e.setHostAndPath(rest)
		return
	}
	first, _, hasPath := cutByte(target, '/')
	switch {
	case target == "" || target == "*" || e.Method == "CONNECT": // these have no path
		return
	case isURL || first == e.Host || looksLikeHost(first):
		if e.Host == "" {
			e.Flags |= recoveredHost
		}
		e.setHostAndPath(target)
	case hasPath && isLetter(first[0]): // a path without its first slash
		e.Path = "/" + target
	default:
		return
	}
	e.Flags |= recoveredPath
}

// setHostAndPath reads a URL from after its scheme. A host that the line gives elsewhere wins.
func (e *Entry) setHostAndPath(url string) {
	authority, _, _ := cutByte(url, '/')
	if e.Host == "" {
		e.Host = authority[strings.LastIndexByte(authority, '@')+1:]
	}
	if e.Path = url[len(authority):]; e.Path == "" {
		e.Path = "/"
	}
}

// looksLikeHost tells api.example.com and api:8080 from the first segment of a path.
func looksLikeHost(s string) bool {
	_, valid := clientOf(s)
	return valid && s[0] != '.' && (strings.ContainsAny(s, ".:") || s == "localhost")
}

// clientOf strips a port and brackets from a logged client, and reports whether
// it could be an address or a host name. nginx's "unix:" and a bare "-" pass.
func clientOf(s string) (string, bool) {
	colons := 0
	for i := range len(s) {
		switch c := s[i]; {
		case isDigit(c), c == '.', isLetter(c), c == '-', c == '_', c == '%', c == '[', c == ']', c == '@', c == '/':
		case c == ':':
			colons++
		default:
			return "", false
		}
	}
	switch {
	case s == "" || len(s) > maxClientBytes:
		return "", false
	case s[0] == '[':
		s, _, _ = cutByte(s[1:], ']')
		_, err := netip.ParseAddr(s)
		return s, err == nil
	case colons == 1:
		host, port, _ := cutByte(s, ':')
		_, numeric := wholeNumber(port, 65535)
		return host, host != "" && (numeric || host == "unix")
	case colons > 1:
		_, err := netip.ParseAddr(s)
		return s, err == nil
	}
	return s, true
}

// wholeNumber reads decimal digits whose value is at most limit, itself under 2^63/10.
func wholeNumber(s string, limit uint64) (n uint64, ok bool) {
	for i := range len(s) {
		if n = n*10 + uint64(s[i]-'0'); !isDigit(s[i]) || n > limit {
			return 0, false
		}
	}
	return n, s != ""
}

func isDigit(c byte) bool  { return c-'0' <= 9 }
func isLetter(c byte) bool { return (c|0x20)-'a' < 26 }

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
