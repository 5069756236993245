package stripe

import (
	"bytes"
	"context"
	"crypto/rand"
	"database/sql"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	sdk "github.com/stripe/stripe-go/v85"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/consumers/consumerstest"
	"github.com/tollbook/tollbook/enforcer/control"
	"github.com/tollbook/tollbook/enforcer/control/store"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/internal/testengines"
	"github.com/tollbook/tollbook/schemas"
)

func TestMain(m *testing.M) { testengines.Main(m) }

const testKey = "sk_test_madeUpForTheseTests"

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// front stands before localstripe. It adds idempotency keys, which that lacks, and faults.
type front struct {
	url string
	mu  sync.Mutex
	// replies is by idempotency key. Clearing it is a day going by.
	replies map[string]reply
	// fault, if set, answers in Stripe's place. It calls pass to let Stripe have the request.
	fault func(w http.ResponseWriter, r *http.Request, pass func(http.ResponseWriter))
}

type reply struct {
	request string
	*httptest.ResponseRecorder
}

func newFront(t *testing.T) *front {
	f, behind := &front{replies: map[string]reply{}}, httputil.NewSingleHostReverseProxy(must(url.Parse(testengines.Stripe(t))))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		f.mu.Lock()
		defer f.mu.Unlock()
		body, _ := io.ReadAll(r.Body)
		pass := func(w http.ResponseWriter) {
			key, request := r.Header.Get("Idempotency-Key"), r.URL.Path+string(body)
			saved, seen := f.replies[key]
			if !seen || key == "" {
				saved, r.Body = reply{request, httptest.NewRecorder()}, io.NopCloser(bytes.NewReader(body))
				behind.ServeHTTP(saved, r.WithContext(t.Context()))
				f.replies[key] = saved
			} else if saved.request != request {
				answer(w, http.StatusBadRequest, "The idempotency key was used with other parameters")
				return
			}
			w.WriteHeader(saved.Code)
			_, _ = w.Write(saved.Body.Bytes())
		}
		if f.fault == nil {
			pass(w)
		} else {
			f.fault(w, r, pass)
		}
	}))
	t.Cleanup(server.Close)
	f.url = server.URL
	return f
}

func answer(w http.ResponseWriter, status int, message string) {
	w.WriteHeader(status)
	_, _ = fmt.Fprintf(w, `{"error": {"type": "invalid_request_error", "message": %q}}`, message)
}

func (f *front) setFault(fault func(w http.ResponseWriter, r *http.Request, pass func(http.ResponseWriter))) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.fault = fault
}

func (f *front) forgetKeys() {
	f.mu.Lock()
	defer f.mu.Unlock()
	clear(f.replies)
}

// rig is a ledger on real engines, whose clock stands still until a test sets it, and a Stripe account.
type rig struct {
	*billing.Ledger
	*front
	t     *testing.T
	ctx   context.Context
	books *consumerstest.Books
	rules *store.Store
	nowUS atomic.Int64

	account *Account
	// stripe goes straight to localstripe.
	stripe *sdk.Client
	// customers and plans are by tenant.
	customers, plans map[string]string
}

const plans = `
plans:
  usd: {price: {currency: USD, base: "10.00", minimum: "26.00"}}
  dearer: {price: {currency: USD, base: "30.00"}}
  jpy: {price: {currency: JPY, base: "1935"}}
  kwd: {price: {currency: KWD, base: "1.004", minimum: "2.008"}}
  isk: {price: {currency: ISK, base: "700"}}
  iqd: {price: {currency: IQD, base: "5"}}
  free: {price: {currency: USD, charges: [{name: Calls, unit: "1"}]}}
  volume: {price: {currency: USD, base: "4.00", charges: [{name: Calls, model: volume, tiers: [{up_to: 10, unit: "2"}, {unit: "1"}]}]}}
`

func newRig(t *testing.T, db *sql.DB) *rig {
	r := &rig{front: newFront(t), t: t, ctx: t.Context(), customers: map[string]string{}, plans: map[string]string{}}
	r.account, r.stripe = must(NewAccount(testKey, r.url)), must(NewAccount(testKey, testengines.Stripe(t))).client
	r.account.transport.firstWait = time.Millisecond
	r.open(db)
	return r
}

func onSQLite(t *testing.T) *rig {
	t.Parallel()
	return newRig(t, testengines.SQLite(t))
}

func onBothStores(t *testing.T, test func(*testing.T, *rig)) {
	t.Parallel()
	testengines.EachControl(t, func(t *testing.T, db *sql.DB) { test(t, newRig(t, db)) })
}

// open starts on empty books, in January 2018.
func (r *rig) open(db *sql.DB) {
	r.set("2018-01-01")
	r.books, r.rules = consumerstest.Open(r.t, testengines.ClickHouse(r.t), db, r.now), must(control.Open(r.ctx, db)).Rules
	r.Ledger = must(billing.Open(r.ctx, db, r.books.Warehouse, r.books.Keeper, r.rules, billing.Options{Now: r.now}))
}

func (r *rig) now() time.Time  { return time.UnixMicro(r.nowUS.Load()) }
func (r *rig) set(date string) { r.nowUS.Store(must(time.Parse(time.DateOnly, date)).UnixMicro()) }

// newCustomer has an address for email, and a coupon.
func (r *rig) newCustomer() string {
	return must(r.stripe.V1Customers.Create(r.ctx, &sdk.CustomerCreateParams{Email: new("ap@example.com"), Metadata: map[string]string{"coupon": "10%"}})).ID
}

// add gives tenants a plan and a customer each, for the next apply.
func (r *rig) add(plan string, tenants ...string) {
	for _, tenant := range tenants {
		r.plans[tenant], r.customers[tenant] = plan, r.newCustomer()
	}
}

func (r *rig) apply() {
	text := plans + "tenants:\n"
	for tenant, plan := range r.plans {
		text += fmt.Sprintf("  %s: {plan: %s, external_id: %q}\n", tenant, plan, r.customers[tenant])
	}
	cfg, _, err := config.Parse("test.yaml", []byte(strings.ReplaceAll(text, `, external_id: ""`, "")))
	check(err)
	must(r.rules.Apply(r.ctx, cfg, store.Options{Actor: "test", Now: r.now()}))
}

// use records one request of some units.
func (r *rig) use(tenant, date string, units uint64) {
	at := must(time.Parse(time.DateOnly, date)).UnixMicro()
	record := schemas.Record{V: 1, Stream: rand.Text(), Seq: 1, TimeUS: at, Tenant: tenant, API: "GET /", Verdict: schemas.Allow, Units: units, Status: 200}
	check(r.books.Streams.Register(r.ctx, schemas.Stream{ID: record.Stream, Kind: schemas.Import, FromUS: at, ToUS: at + 1}))
	only := schemas.SeqRange{FromSeq: 1, ToSeq: 1}
	note := schemas.Note{V: 1, Stream: record.Stream, Seal: &schemas.Seal{
		Number: 1, SeqRange: only, Final: true, Quarters: []schemas.SealedQuarter{{QuarterUS: at, SeqRange: only, Totals: record.Totals()}},
	}}
	check(r.books.Store.Put(r.ctx, []*kgo.Record{consumerstest.Message(record), {Topic: schemas.NotesTopic, Value: note.AppendJSON(nil)}}))
}

// close closes a period two days after its end.
func (r *rig) close(p billing.Period) {
	r.nowUS.Store(p.Start().AddDate(0, 1, 2).UnixMicro())
	if result := must(r.Close(r.ctx, billing.CloseRequest{Period: p, Actor: "finance"})); !result.Complete {
		r.t.Fatalf("%s did not close: %+v", p, result)
	}
}

func (r *rig) lastInvoice(tenant string) string {
	return slices.MaxFunc(must(r.Invoices(r.ctx, billing.Query{Tenant: tenant})), func(a, b billing.Invoice) int { return strings.Compare(a.Number, b.Number) }).Number
}

func (r *rig) credit(tenant, amount string) {
	must(r.Credit(r.ctx, billing.CreditRequest{ID: tenant + amount, Invoice: r.lastInvoice(tenant), Amount: amount, Reason: "Outage", Actor: "finance"}))
}

// send is what the background loop does.
func (r *rig) send(ctx context.Context, q billing.Query) error {
	pusher, err := Open(ctx, r.account, r.Pushes, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	return pusher.Send(ctx, q)
}

func (r *rig) tryPush(ctx context.Context, q billing.Query) error {
	check(r.Pushes.Queue(r.ctx, q, "finance"))
	return r.send(ctx, q)
}

func (r *rig) push(p billing.Period) { check(r.tryPush(r.ctx, billing.Query{Period: p})) }

// atStripe lists a tenant's invoices, oldest first.
func (r *rig) atStripe(tenant string) []*sdk.Invoice {
	found := must(all(r.ctx, r.stripe.V1Invoices.List(r.ctx, &sdk.InvoiceListParams{Customer: new(r.customers[tenant])})))
	slices.Reverse(found)
	return found
}

func (r *rig) pay(tenant string) {
	invoices := r.atStripe(tenant)
	must(r.stripe.V1Invoices.Pay(r.ctx, invoices[len(invoices)-1].ID, &sdk.InvoicePayParams{PaidOutOfBand: new(true)}))
}

// want compares a tenant's invoices at Stripe, each written as "status total" and its credit notes' totals, and then its balance if it has one.
func (r *rig) want(tenant string, want ...string) {
	r.t.Helper()
	var got []string
	for _, inv := range r.atStripe(tenant) {
		text := fmt.Sprint(inv.Status, " ", inv.Total)
		for _, n := range slices.Backward(must(all(r.ctx, r.stripe.V1CreditNotes.List(r.ctx, &sdk.CreditNoteListParams{Invoice: &inv.ID})))) {
			text += fmt.Sprint(" -", n.Total)
		}
		if got = append(got, text); inv.AutoAdvance == (inv.Status == sdk.InvoiceStatusDraft) {
			r.t.Errorf("%s: %s has auto_advance %v", tenant, text, inv.AutoAdvance)
		}
	}
	if balance := must(r.stripe.V1Customers.Retrieve(r.ctx, r.customers[tenant], nil)).Balance; balance != 0 {
		got = append(got, fmt.Sprint("balance ", balance))
	}
	if !slices.Equal(got, want) {
		r.t.Errorf("Stripe has %q for %s, want %q; the ledger has %+v", got, tenant, want, r.documents(tenant))
	}
}

func (r *rig) documents(tenant string) []billing.Push {
	return must(r.Pushes.List(r.ctx, billing.Query{Tenant: tenant, Limit: 100})).Documents
}

// wantStates checks that each of a tenant's documents has a "state: detail" that starts as given.
func (r *rig) wantStates(tenant string, want ...string) {
	r.t.Helper()
	got := r.documents(tenant)
	if !slices.EqualFunc(got, want, func(p billing.Push, want string) bool { return strings.HasPrefix(string(p.State)+": "+p.Detail, want) }) {
		r.t.Errorf("the documents of %s are %+v, want %q", tenant, got, want)
	}
}
