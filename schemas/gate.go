package schemas

import "strings"

// A gateway writes what it charged for a request into the request's record, as meters whose names start with
// "gate:". Restarts and recounts then treat money like any other ceiling on a meter, and the books can set the
// gate's figure beside their own. These meters are never priced, and are not usage. Amounts are in the currency's main unit.
const (
	gatePrefix = "gate:"

	// MeterSpend is what a request took of its spend limits: its cost at the dearest rates, with nothing included.
	MeterSpend = gatePrefix + "spend"
	// MeterUnbilledStatus is 1 in a request that is unbilled only because its plan did not bill its status.
	// A change of the plan's billable can bill such a request, and no other that is unbilled.
	MeterUnbilledStatus = gatePrefix + "unbilled_status"
)

// MarkUnbilledStatus gives the record [MeterUnbilledStatus], unless no plan could bill its status.
func (r *Record) MarkUnbilledStatus() {
	if r.Status >= 500 {
		return
	}
	if r.Meters == nil {
		r.Meters = map[string]Quantity{}
	}
	r.Meters[MeterUnbilledStatus] = Whole(1)
}

// IsGateMeter reports whether a meter is one that a gateway writes for its own count.
func IsGateMeter(name string) bool { return strings.HasPrefix(name, gatePrefix) }

// BalanceMeter names what a request took of a prepaid balance.
func BalanceMeter(currency string) string { return gatePrefix + "balance:" + currency }

// OverrunMeter names the part of [BalanceMeter] that the request had not reserved.
func OverrunMeter(currency string) string { return gatePrefix + "overrun:" + currency }

// IncludedMeter names the quantity that a prepaid request took of a charge's allowance.
func IncludedMeter(allowance string) string { return gatePrefix + "included:" + allowance }

// PaidMeter names the rest of that quantity, for which the request drew on the balance.
func PaidMeter(allowance string) string { return gatePrefix + "paid:" + allowance }

// IsMoneyMeter reports whether a meter is an amount of money that a limit counts.
func IsMoneyMeter(name string) bool { return name == MeterSpend || IsBalanceMeter(name) }

// IsBalanceMeter reports whether a meter is the [BalanceMeter] of some currency.
func IsBalanceMeter(name string) bool { return strings.HasPrefix(name, gatePrefix+"balance:") }
