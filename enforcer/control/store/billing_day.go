package store

import (
	"bytes"
	"slices"
	"time"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
)

// rememberedDays is how long a tenant keeps an earlier billing day. Gateways and recounts look back one period.
const rememberedDays = 70

// noteBillingDays writes EarlierBillingDays into the tenants that are changed, whatever their new bodies say of it.
// A gateway sees only the present version, and needs them to know when the running period began.
func noteBillingDays(changes []controldb.Change, now time.Time) {
	mentions := func(body []byte) bool { return bytes.Contains(body, []byte("billing_day")) }
	for i, c := range changes {
		if c.Kind != rules.KindTenant || c.After == nil || !mentions(c.Before) && !mentions(c.After) {
			continue
		}
		was, is, err := rules.DecodeBoth[rules.Tenant](c.Old(), c.New())
		zone, badZone := time.LoadLocation(is.Timezone)
		if err != nil || badZone != nil {
			continue // validation says what is wrong
		}
		is.EarlierBillingDays = was.EarlierBillingDays
		if today := civil.DateOf(now.In(zone)); c.Before != nil && is.Day() != was.Day() {
			is.EarlierBillingDays = slices.DeleteFunc(was.Cycle().Moved(is.Day(), today).Earlier, func(e civil.EarlierDay) bool {
				return e.Until.Before(today.Plus(-rememberedDays))
			})
		}
		changes[i].After = encode(is)
	}
}
