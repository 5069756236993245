package overview

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

// TenantStatus is whether a tenant is served today.
type TenantStatus string

// The statuses. The last two are of tenants that are known only for their invoices.
const (
	Active    TenantStatus = "active"
	Suspended TenantStatus = "suspended"
	Inactive  TenantStatus = "inactive" // it has not started, or has ended
	Deleted   TenantStatus = "deleted"
	Unlisted  TenantStatus = "unlisted"
)

// TenantEntry is a row of the list of tenants.
type TenantEntry struct {
	Tenant     string       `json:"tenant"`
	Name       string       `json:"name,omitempty"`
	ExternalID string       `json:"external_id,omitempty"`
	Plan       string       `json:"plan,omitempty" doc:"Today's."`
	Status     TenantStatus `json:"status" enum:"active,suspended,inactive,deleted,unlisted"`

	key searchKey
}

// allTenants returns them as they are now, by name. They are read again only after a change, or at a quarter hour, when a date may pass.
func (r *Reader) allTenants(ctx context.Context) ([]TenantEntry, error) {
	snapshot, err := r.config.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	invoices, err := r.ledger.LastInvoiceSeq(ctx)
	if err != nil {
		return nil, err
	}
	nowUS := r.now().UnixMicro()
	from := source{inputs: fmt.Sprint(snapshot.Number(), invoices, schemas.QuarterOf(nowUS))}
	got := r.tenants.get(ctx, question{asked: time.Now()}, "", from, func(ctx context.Context) ([]TenantEntry, error) {
		known, err := r.ledger.KnownTenants(ctx)
		entries := make([]TenantEntry, len(known))
		for i := range known {
			entries[i] = entryOf(&known[i], snapshot, nowUS)
		}
		slices.SortFunc(entries, func(a, b TenantEntry) int { return cmp.Or(cmp.Compare(a.key, b.key), cmp.Compare(a.Tenant, b.Tenant)) })
		return entries, err
	})
	return got.value, got.err
}

func entryOf(k *billing.KnownTenant, snapshot *rules.Snapshot, nowUS int64) TenantEntry {
	e := TenantEntry{Tenant: k.ID, Name: k.Name, ExternalID: k.ExternalID, Status: Unlisted, key: keyOf(append([]string{k.Name, k.ID, k.ExternalID}, k.Former...)...)}
	if k.Deleted {
		e.Status = Deleted
		return e
	}
	st := snapshot.Standing(rules.NamedPrincipal(k.ID, "", ""), nowUS)
	if st.Terms != nil {
		e.Plan = st.Terms.Plan
	}
	switch {
	case !k.Listed:
	case !st.Active:
		e.Status = Inactive
	case st.Suspended:
		e.Status = Suspended
	default:
		e.Status = Active
	}
	return e
}

// TenantQuery picks tenants. Its empty filters match all. With no Sort, the closest matches come first, and then names in order.
type TenantQuery struct {
	Listing
	Plan   string
	Status TenantStatus
}

// TenantList is a page of tenants.
type TenantList struct {
	Tenants []TenantEntry `json:"tenants"`
	Paged
	Total int      `json:"total" doc:"All tenants, whatever the filters."`
	Plans []string `json:"plans" doc:"The plans that any of them is on."`
}

// Tenants lists those of the configuration, and any others that have an invoice. It prices nobody.
func (r *Reader) Tenants(ctx context.Context, q TenantQuery) (TenantList, error) {
	all, err := r.allTenants(ctx)
	if err != nil {
		return TenantList{}, err
	}
	search, plans := wordsOf(q.Search), map[string]bool{}
	orders := map[string]func(a, b *TenantEntry) int{
		"name":        func(a, b *TenantEntry) int { return cmp.Compare(a.key, b.key) },
		"id":          func(a, b *TenantEntry) int { return cmp.Compare(a.Tenant, b.Tenant) },
		"external_id": func(a, b *TenantEntry) int { return cmp.Compare(a.ExternalID, b.ExternalID) },
		"plan":        func(a, b *TenantEntry) int { return cmp.Compare(a.Plan, b.Plan) },
		"status":      func(a, b *TenantEntry) int { return cmp.Compare(a.Status, b.Status) },
	}
	if closeness := search.closeness(); len(search) > 0 {
		orders[""] = func(a, b *TenantEntry) int { return closeness(b.key) - closeness(a.key) }
	}
	list := TenantList{Total: len(all), Plans: []string{}}
	list.Tenants, list.Paged = pageOf(q.Listing, all, func(e *TenantEntry) bool {
		plans[e.Plan] = true
		return passes(q.Plan, e.Plan) && passes(q.Status, e.Status) && search.match(e.key)
	}, orders)
	delete(plans, "")
	list.Plans = append(list.Plans, slices.Sorted(maps.Keys(plans))...)
	return list, nil
}

// names returns some tenants' present names.
func (r *Reader) names(ctx context.Context, tenants []string) (map[string]string, error) {
	all, err := r.allTenants(ctx)
	names := make(map[string]string, len(tenants))
	for _, tenant := range tenants {
		names[tenant] = ""
	}
	for i := range all {
		if _, wanted := names[all[i].Tenant]; wanted {
			names[all[i].Tenant] = all[i].Name
		}
	}
	return names, err
}

// Document is an invoice or a credit note that a search found.
type Document struct {
	Kind     string         `json:"kind" enum:"invoice,credit_note"`
	Number   string         `json:"number"`
	Invoice  string         `json:"invoice,omitempty" doc:"The one that a credit note is against."`
	Tenant   string         `json:"tenant"`
	Name     string         `json:"name,omitempty"`
	Period   billing.Period `json:"period"`
	Currency string         `json:"currency"`
	Amount   string         `json:"amount"`
	IssuedAt time.Time      `json:"issued_at"`
	Void     bool           `json:"void,omitempty"`
}

// Found is the answer to a search.
type Found struct {
	Numbered []Document    `json:"numbered" doc:"The documents that have the text as their number."`
	Tenants  []TenantEntry `json:"tenants" doc:"The 20 closest matches."`
	Matched  int           `json:"matched" doc:"How many tenants match."`
	// Documents leaves out those in Numbered.
	Documents     []Document `json:"documents" doc:"The last 50 invoices of those tenants and the credit notes against them, newest first."`
	MoreDocuments bool       `json:"more_documents,omitempty"`
}

const foundTenants, foundInvoices = 20, 50

// Search finds tenants by name, id or external id, past ones too, and documents by number or by tenant. Blank text finds nothing.
func (r *Reader) Search(ctx context.Context, text string) (Found, error) {
	found := Found{Numbered: []Document{}, Tenants: []TenantEntry{}, Documents: []Document{}}
	if len(wordsOf(text)) == 0 {
		return found, nil
	}
	list, err := r.Tenants(ctx, TenantQuery{Listing: Listing{Search: text, Limit: foundTenants}})
	if err != nil {
		return found, err
	}
	found.Tenants, found.Matched = list.Tenants, list.Matched
	if found.Numbered, err = r.numbered(ctx, text); err != nil {
		return found, err
	}
	var ids []string
	for _, e := range found.Tenants {
		ids = append(ids, e.Tenant)
	}
	invoices, notes, err := r.ledger.LatestDocuments(ctx, ids, foundInvoices+1)
	if err != nil {
		return found, err
	}
	if found.MoreDocuments = len(invoices) > foundInvoices; found.MoreDocuments {
		notes = slices.DeleteFunc(notes, func(n billing.CreditNote) bool { return n.Invoice == invoices[foundInvoices].Number })
		invoices = invoices[:foundInvoices]
	}
	found.Documents, err = r.documents(ctx, invoices, notes)
	found.Documents = slices.DeleteFunc(found.Documents, func(d Document) bool { return slices.Contains(found.Numbered, d) })
	return found, err
}

// numbered finds INV-000012 by "inv 12", "#12" or "INV000012" too.
func (r *Reader) numbered(ctx context.Context, text string) ([]Document, error) {
	prefix, seq := splitNumber(text)
	if seq == 0 {
		return []Document{}, nil
	}
	invoices, notes, err := r.ledger.DocumentsAt(ctx, seq)
	if err != nil {
		return nil, err
	}
	found, err := r.documents(ctx, invoices, notes)
	return slices.DeleteFunc(found, func(d Document) bool {
		own, _ := splitNumber(d.Number)
		return prefix != "" && prefix != own
	}), err
}

// splitNumber returns the letters and digits of a number's prefix, and the number that follows. That is 0 if there is none.
func splitNumber(text string) (prefix string, seq int64) {
	isOther := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	text = strings.TrimRightFunc(fold(text), isOther)
	prefix = strings.TrimRight(text, "0123456789")
	seq, _ = strconv.ParseInt(text[len(prefix):], 10, 64)
	return strings.Join(strings.FieldsFunc(prefix, isOther), ""), seq
}

func (r *Reader) documents(ctx context.Context, invoices []billing.Invoice, notes []billing.CreditNote) ([]Document, error) {
	found := []Document{}
	var credited []string
	for _, n := range notes {
		credited = append(credited, n.Tenant)
	}
	names, err := r.names(ctx, credited)
	for _, n := range slices.Backward(notes) {
		found = append(found, Document{"credit_note", n.Number, n.Invoice, n.Tenant, names[n.Tenant], n.Period, n.Currency, n.Amount, n.IssuedAt, n.Void})
	}
	for i := range invoices {
		inv := &invoices[i]
		found = append(found, Document{"invoice", inv.Number, "", inv.Tenant, inv.Name, inv.Period, inv.Currency, inv.Total, inv.IssuedAt, inv.Void != nil})
	}
	slices.SortStableFunc(found, func(a, b Document) int { return b.IssuedAt.Compare(a.IssuedAt) })
	return found, err
}
