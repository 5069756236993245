package accesslog

import (
	"net/http"
	"strings"
	"time"

	"github.com/segmentio/encoding/json"

	"github.com/tollbook/tollbook/schemas"
)

const (
	causeJSON         cause = "not one whole JSON object (nginx needs escape=json in its log_format)"
	causeJSONNoTime   cause = "no time: expected msec, time_iso8601, time_local, ts or start_time"
	causeJSONNoClient cause = "no client: expected remote_addr, request.client_ip or downstream_remote_address (a forwarding header alone is not trusted)"
	causeJSONNoPath   cause = "no request: expected request, request_uri, request.uri or path"
	causeJSONNoMethod cause = "no method: expected request, request_method, request.method or method"
	causeJSONStatus   cause = "no status from 0 to 999: expected status or response_code"
	causeJSONNotHTTP  cause = "a connection with no HTTP request and no response"
)

// A slot is one fact about a request, which several keys may give.
type slot uint8

const (
	slotTime slot = iota
	slotClient
	slotForwarded
	slotHost
	slotRequestLine
	slotMethod
	slotTarget
	slotStatus
	slotBytes
	slotSeconds
	slotDuration // milliseconds from Envoy, seconds from Caddy
	slotLogger
	slotMessage
	slots
)

// A key fills a slot, unless a key of lower rank is on the same line.
type key struct {
	slot slot
	rank int
}

func ranked(names map[slot][]string) map[string]key {
	keys := map[string]key{}
	for s, list := range names {
		for i, name := range list {
			keys[name] = key{s, i + 1}
		}
	}
	return keys
}

var (
	topKeys = ranked(map[slot][]string{
		slotTime:        {"start_time", "msec", "ts", "time_iso8601", "time_local", "@timestamp", "timestamp", "time"},
		slotClient:      {"remote_addr", "downstream_remote_address", "downstream_remote_address_without_port", "downstream_direct_remote_address", "remote_ip", "client_ip"},
		slotForwarded:   {"http_x_forwarded_for", "x_forwarded_for", "x-forwarded-for", "X-Forwarded-For"},
		slotHost:        {"host", "authority", "http_host", "server_name", "vhost"},
		slotRequestLine: {"request"},
		slotMethod:      {"request_method", "method"},
		slotTarget:      {"request_uri", "path", "uri", "url"},
		slotStatus:      {"status", "response_code", "status_code", "response_status"},
		slotBytes:       {"body_bytes_sent", "size", "bytes_sent", "bytes"}, // nginx's bytes_sent includes headers
		slotSeconds:     {"request_time"},
		slotDuration:    {"duration"},
		slotLogger:      {"logger"},
		slotMessage:     {"msg"},
	})
	// caddyKeys are those inside "request". Caddy sets client_ip from a
	// forwarding header only for the proxies that it was told to trust.
	caddyKeys = ranked(map[slot][]string{
		slotClient: {"client_ip", "remote_ip", "remote_addr"},
		slotHost:   {"host"},
		slotMethod: {"method"},
		slotTarget: {"uri"},
	})
)

// jsonParser reads a JSON line. nginx and Envoy have no fixed keys, so it goes
// by the names of their variables, and takes strings and numbers alike.
type jsonParser struct {
	clock  clock
	tokens json.Tokenizer
	raw    []byte

	values [slots]string // empty for null, "" and "-"
	ranks  [slots]int
	named  [slots]bool // a key was there, even if it had no value
	caddy  bool        // "request" is an object
	noBody bool        // a size was "-", which is how the common format writes 0
}

func (p *jsonParser) parse(line string, e *Entry) cause {
	if !p.scan(line) {
		return causeJSON
	}
	v := &p.values
	if p.isCaddyMessage() {
		return notAccess
	}
	if v[slotTime] == "" {
		return causeJSONNoTime
	}
	var why cause
	if e.TimeUS, why = p.clock.parse(v[slotTime]); why != readable {
		return why
	}
	if v[slotClient] == "" {
		return causeJSONNoClient
	}
	if !e.setClient(v[slotClient]) {
		return causeClient
	}
	if strings.IndexByte(v[slotClient], ',') >= 0 {
		e.Flags |= Recovered
	}
	if e.Flags&ClientList == 0 {
		e.Forwarded = v[slotForwarded]
	}
	var ok bool
	if e.Status, ok = jsonCount(v[slotStatus], 999); !ok {
		return causeJSONStatus
	}
	if e.Bytes, ok = jsonCount(v[slotBytes], schemas.MaxQuantity); !ok && v[slotBytes] != "" {
		return causeBytes
	}
	if why := p.request(e); why != readable {
		return why
	}
	e.EndUS, e.DurationUS = e.TimeUS, p.durationUS()
	if p.timedBy("start_time") {
		e.EndUS += int64(e.DurationUS)
	}
	if e.Print = printOf(line, len(line)); v[slotBytes] == "" && !p.noBody && e.mayHaveBody() {
		e.Flags |= Unsized
	}
	return readable
}

func (e *Entry) mayHaveBody() bool {
	return e.Method != http.MethodHead && e.Status != http.StatusNoContent && e.Status != http.StatusNotModified
}

func (p *jsonParser) timedBy(name string) bool { return p.ranks[slotTime] == topKeys[name].rank }

// isCaddyMessage tells Caddy's other lines from its access lines. Its error and
// proxy loggers repeat a request and its status, which would count it twice.
func (p *jsonParser) isCaddyMessage() bool {
	if !p.named[slotMessage] || !p.timedBy("ts") {
		return false
	}
	if logger := p.values[slotLogger]; logger != "" {
		return !strings.HasPrefix(logger, "http.log.access")
	}
	return !p.named[slotStatus]
}

// request prefers the request line, because nginx's $uri is the rewritten path.
func (p *jsonParser) request(e *Entry) cause {
	v := &p.values
	e.Host = v[slotHost]
	if e.setRequestLine(v[slotRequestLine]); e.Method != "" {
		return readable
	}
	target := v[slotTarget]
	if target == "" {
		target = v[slotRequestLine] // some formats put only the target there
	}
	e.Method = v[slotMethod]
	e.setTarget(target, p.ranks[slotTarget] == topKeys["url"].rank)
	switch {
	case !p.named[slotRequestLine] && !p.named[slotTarget]:
		return causeJSONNoPath
	case e.Flags&recoveredPath != 0 && e.Method == "" && v[slotTarget] == "":
		e.Host, e.Path = v[slotHost], "" // the request line is noise, such as SSH-2.0-Go
		e.Flags &^= recoveredHost | recoveredPath
	case e.Path != "" && e.Flags&recoveredPath == 0 && !p.named[slotMethod]:
		return causeJSONNoMethod
	case target == "" && e.Method == "" && e.Status == 0:
		return causeJSONNotHTTP
	case e.Path != "" && e.Method == "" && e.Status < http.StatusBadRequest:
		e.Flags |= NoMethod
	}
	return readable
}

// durationUS is 0 where the duration cannot be read: no charge depends on it,
// so it is no reason to lose a request.
func (p *jsonParser) durationUS() uint64 {
	text, shift := p.values[slotSeconds], 6
	if text == "" {
		if text = p.values[slotDuration]; p.timedBy("start_time") {
			shift = 3
		}
	}
	if text == "" {
		return 0
	}
	whole, fraction, ok := splitDecimal(text)
	if !ok {
		d, _ := time.ParseDuration(text) // Caddy's duration_format string
		return uint64(min(max(d.Microseconds(), 0), schemas.MaxQuantity))
	}
	if p.caddy && fraction == "" && len(whole) > 3 {
		shift = -3 // its duration_format nano: seconds that long are never whole
	}
	if us, ok := scale(whole, fraction, shift, schemas.MaxQuantity); ok {
		return us
	}
	return 0
}

// jsonCount reads a whole number, which a writer of doubles may spell 200.0 or 1e+06.
func jsonCount(s string, limit uint64) (uint64, bool) {
	if n, ok := wholeNumber(s, limit); ok {
		return n, true
	}
	whole, fraction, ok := splitDecimal(s)
	if !ok || strings.Trim(fraction, "0") != "" {
		return 0, false
	}
	return wholeNumber(whole, limit)
}

// scan fills the slots, and reports whether the line is one whole object.
func (p *jsonParser) scan(line string) bool {
	p.values, p.ranks, p.named, p.caddy, p.noBody = [slots]string{}, [slots]int{}, [slots]bool{}, false, false
	p.raw = append(p.raw[:0], line...)
	t := &p.tokens
	t.Reset(p.raw)
	var current key // rank 0: the next value is of no interest
	// Caddy's X-Forwarded-For is a list of strings in request.headers.
	inRequest, inForwarded := false, false
	for t.Next() {
		switch {
		case t.Delim == '}' && t.Depth == 0:
			return t.Remaining() == 0
		case t.Delim == '{' && t.Depth == 1 && current.slot == slotRequestLine:
			inRequest, p.caddy, current = true, true, key{}
		case t.Delim == ':':
		case t.Delim != 0:
			current = key{}
		case t.IsKey && t.Depth == 1:
			current, inRequest, inForwarded = topKeys[string(t.String())], false, false
		case t.IsKey && t.Depth == 2 && inRequest:
			current, inForwarded = caddyKeys[string(t.String())], false
		case t.IsKey && t.Depth == 3 && inRequest:
			inForwarded = string(t.Value) == `"X-Forwarded-For"`
		case inForwarded && t.Value.String():
			p.values[slotForwarded] = strings.TrimPrefix(p.values[slotForwarded]+","+string(t.String()), ",")
		case current.rank != 0:
			p.take(current, line)
		}
	}
	return false
}

// take offers the tokenizer's value to a slot.
func (p *jsonParser) take(k key, line string) {
	t := &p.tokens
	p.named[k.slot] = true
	if held := p.ranks[k.slot]; t.Value.Null() || held != 0 && held < k.rank {
		return
	}
	end := len(line) - t.Remaining()
	value := line[end-len(t.Value) : end]
	if t.Value.String() {
		if value = value[1 : len(value)-1]; strings.IndexByte(value, '\\') >= 0 {
			value = string(t.String())
		}
	}
	if value = trim(value); value != "" && value != "-" {
		p.values[k.slot], p.ranks[k.slot] = value, k.rank
	} else if value == "-" && k.slot == slotBytes {
		p.noBody = true
	}
}
