package eventfiles

// What a row's tenant says about how to read it.

import (
	"fmt"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// forTenant returns the time to record for a text that was read as at. With no --zone, a date alone is that day on the
// tenant's calendar, and a time is in UTC unless that would decide its period.
func (l *layout) forTenant(tenant, text string, at time.Time) (time.Time, error) {
	if l.opts.Zone != nil {
		return at, nil
	}
	local := l.times
	calendar := l.snapshot.Standing(rules.NamedPrincipal(tenant, "", ""), at.UnixMicro()).Calendar
	if local.zone = calendar.Zone; local.zone == nil || local.zone == time.UTC {
		return at, nil
	}
	there, err := local.read(text)
	from, to := calendar.Bounds(rules.Month, at)
	switch {
	case err != nil || there.Equal(at):
		return at, nil
	case isDateAlone(text):
		return there, nil
	case there.Before(from) || !there.Before(to):
		return at, ambiguity(fmt.Sprintf("has no zone, so its month is ambiguous for a tenant that is billed in %s. "+
			"Give the zone in which it was written, such as --zone UTC or --zone %[1]s", local.zone))
	}
	return at, nil
}

// tenantEvidence is whom the values of one column name, in a file for which --tenant was given.
type tenantEvidence struct {
	given     bool   // that tenant
	other     string // the first other one
	otherLine uint64
}

// checkTenant refuses a file that lists the tenant of --tenant among others. Its user has taken the flag for a filter.
func (l *layout) checkTenant(c cell, line uint64, e *tenantEvidence) error {
	// A number in any other column is a tenant's name only by chance.
	if l.opts.Tenant == "" || allDigits(c.text) && !slices.Contains(tenantNames, c.name) {
		return nil
	}
	switch tenant, matches := l.snapshot.TenantNamed(c.text); {
	case matches != 1:
	case tenant == l.tenantNamed(l.opts.Tenant):
		e.given = true
	case e.other == "":
		e.other, e.otherLine = tenant, line
	}
	if !e.given || e.other == "" {
		return nil
	}
	return fileFault(fmt.Sprintf("its column %.60q names several tenants, such as %q on line %d, and --tenant would bill every row to %q. "+
		"Give that column as --tenant-field, or remove the rows or the column", c.label, e.other, e.otherLine, l.opts.Tenant))
}
