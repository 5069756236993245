package schemas

import (
	"strings"
	"unsafe"
)

// decodePlain is a shortcut for the messages that [Record.AppendJSON] usually
// writes: fields in their order, no lists, no spaces, and ASCII with no escapes.
// It reports false for any other, and the JSON decoder then has the last word.
func (r *Record) decodePlain(msg []byte) bool {
	p := plain{unsafe.String(unsafe.SliceData(msg), len(msg))}
	if !p.skip(`{"v":1`) {
		return false
	}
	*r = Record{
		V: 1, Stream: p.text(`,"stream":"`), Seq: p.number(`,"seq":`),
		TimeUS: int64(p.number(`,"time_us":`)), DurationUS: p.number(`,"duration_us":`),
		Tenant: p.text(`,"tenant":"`), Application: p.text(`,"application":"`), Credential: p.text(`,"credential":"`),
		Plan: p.text(`,"plan":"`), Tier: Tier(p.text(`,"tier":"`)),
		Service: p.text(`,"service":"`), API: p.text(`,"api":"`),
		Verdict: Verdict(p.text(`,"verdict":"`)), Scope: Scope(p.text(`,"scope":"`)), Policy: p.text(`,"policy":"`),
		Degraded: p.skip(`,"degraded":true`), Units: p.number(`,"units":`),
		Status: p.number(`,"status":`), Bytes: p.number(`,"bytes":`), RetryAfterMS: p.number(`,"retry_after_ms":`),
		Unbilled: p.skip(`,"unbilled":true`), Node: p.text(`,"node":"`), Region: p.text(`,"region":"`),
		Snapshot: p.number(`,"snapshot":`), RequestID: p.text(`,"request_id":"`),
	}
	return p.rest == "}"
}

// plain takes fields off the front of a message. One that is absent is zero. One
// that is not plain stays where it is, so that the end is never reached.
type plain struct{ rest string }

func (p *plain) skip(field string) (found bool) {
	p.rest, found = strings.CutPrefix(p.rest, field)
	return found
}

func (p *plain) text(key string) string {
	s, found := strings.CutPrefix(p.rest, key)
	for i := 0; found && i < len(s); i++ {
		if c := s[i]; c == '"' {
			p.rest = s[i+1:]
			return s[:i]
		} else if c-' ' >= 0x80-' ' || c == '\\' {
			break
		}
	}
	return ""
}

func (p *plain) number(key string) (n uint64) {
	s, found := strings.CutPrefix(p.rest, key)
	digits := 0
	for ; found && digits < len(s) && isDigit(s[digits]); digits++ {
		n = 10*n + uint64(s[digits]-'0')
	}
	if digits == 1 || digits > 1 && digits <= maxDigits && s[0] != '0' {
		p.rest = s[digits:]
	}
	return n
}
