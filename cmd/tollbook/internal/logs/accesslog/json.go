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

// An attribute is one fact about a request, which several keys may give.
type attribute uint8

const (
	attrTime attribute = iota
	attrClient
	attrForwarded
	attrHost
	attrRequestLine
	attrMethod
	attrTarget
	attrStatus
	attrBytes
	attrSeconds
	attrDuration // milliseconds from Envoy, seconds from Caddy
	attrLogger
	attrMessage
	attributes
)

// A key fills an attribute, unless a key of lower rank is on the same line.
type key struct {
	attribute attribute
	rank      int
}

func ranked(names map[attribute][]string) map[string]key {
	keys := map[string]key{}
	for s, list := range names {
		for i, name := range list {
			keys[name] = key{s, i + 1}
		}
	}
	return keys
}

var (
	topKeys = ranked(map[attribute][]string{
		attrTime:        {"start_time", "msec", "ts", "time_iso8601", "time_local", "@timestamp", "timestamp", "time"},
		attrClient:      {"remote_addr", "downstream_remote_address", "downstream_remote_address_without_port", "downstream_direct_remote_address", "remote_ip", "client_ip"},
		attrForwarded:   {"http_x_forwarded_for", "x_forwarded_for", "x-forwarded-for", "X-Forwarded-For"},
		attrHost:        {"host", "authority", "http_host", "server_name", "vhost"},
		attrRequestLine: {"request"},
		attrMethod:      {"request_method", "method"},
		attrTarget:      {"request_uri", "path", "uri", "url"},
		attrStatus:      {"status", "response_code", "status_code", "response_status"},
		attrBytes:       {"body_bytes_sent", "size", "bytes_sent", "bytes"}, // nginx's bytes_sent includes headers
		attrSeconds:     {"request_time"},
		attrDuration:    {"duration"},
		attrLogger:      {"logger"},
		attrMessage:     {"msg"},
	})
	// caddyKeys are those inside "request". Caddy sets client_ip from a
	// forwarding header only for the proxies that it was told to trust.
	caddyKeys = ranked(map[attribute][]string{
		attrClient: {"client_ip", "remote_ip", "remote_addr"},
		attrHost:   {"host"},
		attrMethod: {"method"},
		attrTarget: {"uri"},
	})
)

// jsonParser reads a JSON line. nginx and Envoy have no fixed keys, so it goes
// by the names of their variables, and takes strings and numbers alike.
type jsonParser struct {
	times  timeParser
	tokens json.Tokenizer
	raw    []byte

	values [attributes]string // empty for null, "" and "-"
	ranks  [attributes]int
	named  [attributes]bool // a key was there, even if it had no value
	caddy  bool             // "request" is an object
	noBody bool             // a size was "-", which is how the common format writes 0
}

func (p *jsonParser) parse(line string, e *Entry) cause {
	if !p.scan(line) {
		return causeJSON
	}
	v := &p.values
	if p.isCaddyMessage() {
		return notAccess
	}
	if v[attrTime] == "" {
		return causeJSONNoTime
	}
	var why cause
	if e.TimeUS, why = p.times.parse(v[attrTime]); why != readable {
		return why
	}
	if v[attrClient] == "" {
		return causeJSONNoClient
	}
	if !e.setClient(v[attrClient]) {
		return causeClient
	}
	if strings.IndexByte(v[attrClient], ',') >= 0 {
		e.Flags |= Recovered
	}
	if e.Flags&ClientList == 0 {
		e.Forwarded = v[attrForwarded]
	}
	var ok bool
	if e.Status, ok = jsonCount(v[attrStatus], 999); !ok {
		return causeJSONStatus
	}
	if e.Bytes, ok = jsonCount(v[attrBytes], schemas.MaxQuantity); !ok && v[attrBytes] != "" {
		return causeBytes
	}
	if why := p.request(e); why != readable {
		return why
	}
	e.EndUS, e.DurationUS = e.TimeUS, p.durationUS()
	if p.timedBy("start_time") {
		e.EndUS += int64(e.DurationUS)
	}
	if e.Fingerprint = fingerprintOf(line, len(line)); v[attrBytes] == "" && !p.noBody && e.mayHaveBody() {
		e.Flags |= Unsized
	}
	return readable
}

func (e *Entry) mayHaveBody() bool {
	return e.Method != http.MethodHead && e.Status != http.StatusNoContent && e.Status != http.StatusNotModified
}

func (p *jsonParser) timedBy(name string) bool { return p.ranks[attrTime] == topKeys[name].rank }

// isCaddyMessage tells Caddy's other lines from its access lines. Its error and
// proxy loggers repeat a request and its status, which would count it twice.
func (p *jsonParser) isCaddyMessage() bool {
	if !p.named[attrMessage] || !p.timedBy("ts") {
		return false
	}
	if logger := p.values[attrLogger]; logger != "" {
		return !strings.HasPrefix(logger, "http.log.access")
	}
	return !p.named[attrStatus]
}

// request prefers the request line, because nginx's $uri is the rewritten path.
func (p *jsonParser) request(e *Entry) cause {
	v := &p.values
	e.Host = v[attrHost]
	if e.setRequestLine(v[attrRequestLine]); e.Method != "" {
		return readable
	}
	target := v[attrTarget]
	if target == "" {
		target = v[attrRequestLine] // some formats put only the target there
	}
	e.Method = v[attrMethod]
	e.setTarget(target, p.ranks[attrTarget] == topKeys["url"].rank)
	switch {
	case !p.named[attrRequestLine] && !p.named[attrTarget]:
		return causeJSONNoPath
	case e.Flags&recoveredPath != 0 && e.Method == "" && v[attrTarget] == "":
		e.Host, e.Path = v[attrHost], "" // the request line is noise, such as SSH-2.0-Go
		e.Flags &^= recoveredHost | recoveredPath
	case e.Path != "" && e.Flags&recoveredPath == 0 && !p.named[attrMethod]:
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
	text, shift := p.values[attrSeconds], 6
	if text == "" {
		if text = p.values[attrDuration]; p.timedBy("start_time") {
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

// scan fills the attributes, and reports whether the line is one whole object.
func (p *jsonParser) scan(line string) bool {
	p.values, p.ranks, p.named, p.caddy, p.noBody = [attributes]string{}, [attributes]int{}, [attributes]bool{}, false, false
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
		case t.Delim == '{' && t.Depth == 1 && current.attribute == attrRequestLine:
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
			p.values[attrForwarded] = strings.TrimPrefix(p.values[attrForwarded]+","+string(t.String()), ",")
		case current.rank != 0:
			p.take(current, line)
		}
	}
	return false
}

// take offers the tokenizer's value to an attribute.
func (p *jsonParser) take(k key, line string) {
	t := &p.tokens
	p.named[k.attribute] = true
	if held := p.ranks[k.attribute]; t.Value.Null() || held != 0 && held < k.rank {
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
		p.values[k.attribute], p.ranks[k.attribute] = value, k.rank
	} else if value == "-" && k.attribute == attrBytes {
		p.noBody = true
	}
}
