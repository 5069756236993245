package reconcile

import (
	"encoding/binary"
	"strings"

	"github.com/tollbook/tollbook/schemas"
)

func packNumbers(columns ...string) string {
	return "reinterpretAsFixedString(" + strings.Join(columns, "), reinterpretAsFixedString(") + "), "
}

// packTexts ends each text with 0xFF, which UTF-8 never contains.
func packTexts(columns ...string) string {
	return "toString(" + strings.Join(columns, `), '\xFF', toString(`) + `), '\xFF', `
}

// packing is the unread rest of a packed row.
type packing string

func (p *packing) number() uint64 {
	s := *p
	if len(s) < 8 {
		return 0
	}
	*p = s[8:]
	return binary.LittleEndian.Uint64([]byte(s[:8]))
}

func (p *packing) text() string {
	text, rest, _ := strings.Cut(string(*p), "\xff")
	*p = packing(rest)
	return text
}

func (p *packing) selector() schemas.Selector {
	return schemas.Selector{Tenant: p.text(), Application: p.text(), Credential: p.text(), Plan: p.text(), Service: p.text(), API: p.text()}
}

// count is one row of a counter report.
type count struct {
	schemas.Count
	stream string
	report uint64
	// identity is the same for all counts of one key. A ceiling is a new key in each period.
	identity string
}

func unpackCount(p packing) (c count) {
	c.report, c.Admitted, c.Refused = p.number(), p.number(), p.number()
	c.Rate, c.PerUS, c.Burst, c.Ceiling = p.number(), int64(p.number()), p.number(), p.number()
	c.stream = p.text()
	c.identity = string(p)
	c.PeriodFromUS, c.PeriodToUS = int64(p.number()), int64(p.number())
	c.Scope, c.Policy, c.Meter = schemas.Scope(p.text()), p.text(), p.text()
	c.Selector = p.selector()
	return c
}

// admission is the record of an allowed request.
type admission struct {
	schemas.Selector
	stream          string
	decidedUS       int64
	units, snapshot uint64
	degraded        bool
	meters          packing
}

func unpackAdmission(p packing, decidedUS int64) admission {
	a := admission{decidedUS: decidedUS, units: p.number(), snapshot: p.number(), degraded: p.text() != "", stream: p.text(), Selector: p.selector()}
	a.meters = p
	return a
}

// amount is what the request spent of a limit on this meter.
func (a *admission) amount(meter string) uint64 {
	switch meter {
	case "", "units":
		return a.units
	case "requests":
		return 1
	}
	for p := a.meters; p != ""; {
		if name, n := p.text(), p.number(); name == meter {
			return n
		}
	}
	return 0
}
