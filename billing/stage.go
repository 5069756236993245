package billing

import (
	"cmp"
	"crypto/sha256"
	"hash"
	"slices"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/internal/spill"
)

// staged is a close that is priced, numbered and encoded, so that its transaction has only to insert rows.
// The rows wait outside memory. They are valid only while the ledger's last numbers are still those of the draft.
type staged struct {
	draft *draft
	at    time.Time
	// correctionPins has the pin that each corrected period gets.
	correctionPins map[Period]int64
	// activity is that of the usage that each period is pinned with.
	activity map[Period]books.Activity
	// exclusions is the last entry of their log that the draft has.
	exclusions int64

	accounts spill.List[accountRow]
	invoices spill.List[invoiceRow]
	drawings spill.List[drawingRow]
	closed   []Outcome // in the order of tenants
	carriers []string  // the tenants whose carried lines are on the invoices
	summary  summary
	digests  hash.Hash
}

type accountRow struct {
	Period, Tenant, Body   string
	FromUS, ToUS, ClosedUS int64
}

type drawingRow struct {
	Tenant, Period, Body string
	Pin                  int64
}

type invoiceRow struct {
	Issued   IssuedInvoice
	Seq      int64
	Replaces int64
	Body     string
	Corrects []Period
}

// IssuedInvoice is what [Options.Issued] is told of an [Invoice].
type IssuedInvoice struct {
	Number, Tenant, ExternalID string
	Period                     Period
	Currency, Total            string
	TotalMinor                 int64
	IssuedAt                   time.Time
	Digest                     string
	Replaces, PurchaseOrder    string
	DueDate                    string
}

// summary is what the audit trail keeps of a close.
type summary struct {
	Tenant   string `json:"tenant,omitempty"`
	Tenants  int    `json:"tenants"`
	Invoices int    `json:"invoices"`
	First    string `json:"first,omitempty"`
	Last     string `json:"last,omitempty"`
	Pin      int64  `json:"pin"`
	// Digest is the SHA-256 of the invoices' digests, one after the other.
	Digest string `json:"digest"`
}

// newStaged gives the next pin to the draft's period, and those after it to the periods that it corrects.
func newStaged(d *draft, pin *books.Pin) *staged {
	s := &staged{
		draft: d, at: instant(d.ledger.opts.Now().UnixMicro()), correctionPins: map[Period]int64{},
		summary: summary{Tenant: d.tenant, Pin: d.last.pins + 1}, digests: sha256.New(),
		activity: map[Period]books.Activity{d.period: pin.Activity()}, exclusions: d.exclusions.Last(),
	}
	for _, r := range d.revisions {
		if len(r.owing) > 0 {
			s.correctionPins[r.period] = s.summary.Pin + int64(len(s.correctionPins)) + 1
			s.activity[r.period] = r.usage.Activity()
		}
	}
	return s
}

func (s *staged) discard() {
	s.accounts.Close()
	s.invoices.Close()
	s.drawings.Close()
}

// add stages one tenant.
func (s *staged) add(b *bill) error {
	s.stamp(&b.account)
	s.closed = append(s.closed, Outcome{b.account.Tenant, s.draft.period, StatusClosed, b.account.To})
	s.summary.Tenants++
	if s.draft.carried[b.account.Tenant] != nil {
		s.carriers = append(s.carriers, b.account.Tenant)
	}
	err := s.addAccount(&b.account)
	for i := range b.corrected {
		b.corrected[i].BilledPin = s.correctionPins[b.corrected[i].Period]
		err = cmp.Or(err, s.addAccount(&b.corrected[i]))
	}
	for _, d := range b.drawings {
		d.Pin, d.Changes = cmp.Or(s.correctionPins[d.Period], s.summary.Pin), s.activity[d.Period].In(d.Range)
		d.Exclusions = s.exclusions
		err = cmp.Or(err, s.drawings.Add(drawingRow{d.Tenant, string(d.Period), encode(d), d.Pin}))
	}
	for i := range b.invoices {
		err = cmp.Or(err, s.addInvoice(&b.invoices[i]))
	}
	return err
}

// stamp marks an account as closed by this close.
func (s *staged) stamp(a *Account) {
	a.Pin, a.BilledPin, a.ClosedAt = s.summary.Pin, s.summary.Pin, s.at
}

func (s *staged) addAccount(a *Account) error {
	return s.accounts.Add(accountRow{string(a.Period), a.Tenant, encode(a), a.From.UnixMicro(), a.To.UnixMicro(), a.ClosedAt.UnixMicro()})
}

// addInvoice makes a provisional invoice final under the next number.
func (s *staged) addInvoice(inv *Invoice) error {
	s.summary.Invoices++
	row := invoiceRow{Seq: s.draft.last.invoices + int64(s.summary.Invoices)}
	for i := range inv.Lines {
		l := &inv.Lines[i]
		if l.Corrects != "" && l.Voided == "" {
			l.Pin = s.correctionPins[l.Corrects]
		}
		if l.Corrects != "" && l.Corrects != inv.Period && !slices.Contains(row.Corrects, l.Corrects) {
			row.Corrects = append(row.Corrects, l.Corrects)
		}
	}
	// When the books were first configured tells two ledgers apart, and outlasts a restore.
	inv.Key = shortDigest(strconv.FormatInt(s.draft.config.sinceUS, 10), inv.fingerprint())
	if old := s.draft.replaces; old != nil {
		inv.Replaces, row.Replaces, inv.Key = old.Number, old.seq(), shortDigest(inv.Key, cmp.Or(old.Key, old.Digest))
	}
	zone, err := s.draft.config.location(inv.Timezone)
	if err != nil {
		return err
	}
	inv.DueDate = s.draft.config.dueDate(inv, s.at, zone)
	prefix, _ := s.draft.config.invoicing().Prefixes()
	row.Body = inv.issue(numbered(prefix, row.Seq), s.summary.Pin, s.at)
	row.Issued = IssuedInvoice{
		inv.Number, inv.Tenant, inv.ExternalID, inv.Period, inv.Currency, inv.Total, inv.TotalMinor, inv.IssuedAt, inv.Digest,
		inv.Replaces, inv.PurchaseOrder, inv.DueDate.String(),
	}

	s.summary.First, s.summary.Last = cmp.Or(s.summary.First, inv.Number), inv.Number
	s.digests.Write([]byte(inv.Digest))
	return s.invoices.Add(row)
}
