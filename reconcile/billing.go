package reconcile

import (
	"time"

	"github.com/tollbook/tollbook/billing"
)

// Billing is how a period's records became its invoices. Each tenant's period is in its own time zone.
type Billing struct {
	Period billing.Period `json:"period"`
	// Ended says that the period is over, and Closed that it is closed, for every tenant.
	Ended  bool `json:"ended"`
	Closed bool `json:"closed"`
	// ClosedAt is the time of the last close that took some of its tenants.
	ClosedAt time.Time `json:"closed_at,omitzero"`
	// Tenants that no configuration lists are counted only if they have a record.
	ClosedTenants uint64 `json:"closed_tenants"`
	OpenTenants   uint64 `json:"open_tenants"`

	Invoices     uint64 `json:"invoices"`
	FirstInvoice string `json:"first_invoice,omitempty"`
	LastInvoice  string `json:"last_invoice,omitempty"`

	Control Control `json:"control"`
	CutOff  CutOff  `json:"cut_off"`
	// Uncharged is of all the tenants, by the raw records.
	billing.Uncharged

	// Rows has those with faults first, and then by currency the largest.
	Rows      []AccountRow `json:"rows"`
	TotalRows uint64       `json:"total_rows"`
	// CreditNotes has the first of those against the period's invoices.
	CreditNotes      []billing.CreditNote `json:"credit_notes"`
	TotalCreditNotes uint64               `json:"total_credit_notes"`
}

// Control follows the records of the proof's range down to the invoices. Records
// is the sum of the rest.
//
// It draws on three sources. Records is by the seals, or for one tenant by the
// usage totals. Unpriced, Included and Billed are by the rollups that the invoices
// pinned. The others are by the raw records.
type Control struct {
	Records uint64 `json:"records"`
	// OtherPeriods lie in the month before or after, in their tenant's time zone.
	OtherPeriods uint64 `json:"other_periods"`
	Denied       uint64 `json:"denied"`
	Shed         uint64 `json:"shed"`
	NotBillable  uint64 `json:"not_billable"`
	// See [Totals] for these two.
	Awaited uint64 `json:"awaited,omitempty"`
	Copies  uint64 `json:"copies,omitempty"`
	// Excluded ones would be billable, but for an exclusion that is in force now.
	Excluded uint64 `json:"excluded,omitempty"`

	// The rest are billable. Open ones are of tenants that are not closed, and
	// Late ones came, or were put back, after the close and are on no invoice.
	Open uint64 `json:"open"`
	Late uint64 `json:"late"`
	// Voided ones are charged for by an invoice that is void, and has not been issued again.
	Voided uint64 `json:"voided,omitempty"`
	// Unpriced ones fall on days when their tenant had no price.
	Unpriced uint64 `json:"unpriced"`
	// Included ones cost nothing more: they are within included units or a free
	// tier, or no charge covers their route.
	Included uint64 `json:"included"`
	Billed   uint64 `json:"billed"`

	Unexplained int64 `json:"unexplained"`
}

// CutOff counts the records, of any verdict, that arrived after their period was closed.
type CutOff struct {
	Records uint64 `json:"records"`
	// Corrected is those of them that a later invoice has taken in.
	Corrected uint64 `json:"corrected"`
	// Rows has the tenants with most such records.
	Rows      []AccountRow `json:"rows"`
	TotalRows uint64       `json:"total_rows"`
}

// Money sets what was invoiced in one currency against what the records are worth.
type Money struct {
	Currency string `json:"currency"`
	// Invoiced is the period's own lines but for true-ups and prepaid ones, and Corrections those for it on later invoices.
	Invoiced    string `json:"invoiced"`
	Corrections string `json:"corrections"`
	// Recomputed prices the closed tenants' raw records, late ones too.
	Recomputed string `json:"recomputed"`
	// Difference is Invoiced + Corrections − Recomputed.
	Difference string `json:"difference"`
	// Pending is what late records and voids will add to the next invoice.
	Pending string `json:"pending"`
	// Unexplained is Difference + Pending. It must be 0.
	Unexplained string `json:"unexplained"`

	// Discounts is the size of the discount lines, which Invoiced has had taken off. Commitments is the true-ups
	// on this period's invoices. Each is empty if there is no such line.
	Discounts   string `json:"discounts,omitempty"`
	Commitments string `json:"commitments,omitempty"`
	// Carried is the corrections on this period's invoices: those for earlier periods, and on a reissue what it takes back of later ones.
	Carried string `json:"carried"`
	Credits string `json:"credits"`
	// Prepaid is what balances paid of this period's invoices. It and the last three are empty if there is no such thing.
	Prepaid string `json:"prepaid,omitempty"`
	// Net is Invoiced + Commitments + Carried − Prepaid − Credits: what this period's invoices ask for.
	Net string `json:"net"`
	// Voided is the totals of this period's void invoices, or empty if it has none. They and their credit notes are in no other figure.
	Voided string `json:"voided,omitempty"`
	// Open is what the tenants that are not closed would owe so far. It is in no other figure.
	Open string `json:"open"`

	// Drawn is what closes drew from balances for the period's usage, exactly. Paid is the prepaid lines for
	// that, on any invoice. Rounding is Paid − Drawn.
	Drawn    string `json:"drawn,omitempty"`
	Paid     string `json:"paid,omitempty"`
	Rounding string `json:"rounding,omitempty"`
}

// Amount is a sum of money.
type Amount struct {
	Currency string `json:"currency"`
	Amount   string `json:"amount"`
}

// AccountRow is one tenant's period in one currency, or in none if it has no price.
type AccountRow struct {
	Tenant  string `json:"tenant"`
	Name    string `json:"name,omitempty"` // as on its invoice
	Closed  bool   `json:"closed"`
	Invoice string `json:"invoice,omitempty"`
	// VoidInvoices lists those of the period that are void.
	VoidInvoices []string `json:"void_invoices,omitempty"`
	// CorrectedOn lists the later invoices that carry its corrections.
	CorrectedOn []string `json:"corrected_on,omitempty"`
	Money
	// LateRecords is the tenant's part of [CutOff.Records], whatever the currency.
	LateRecords uint64 `json:"late_records"`
	Faults      []Kind `json:"faults,omitempty"`

	sums    sums
	altered []string // the numbers of the documents
}
