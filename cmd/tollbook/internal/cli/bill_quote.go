package cli

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tollbook/tollbook/billing"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// quote is what a whole month of some usage would cost.
type quote struct {
	Tenant     string       `json:"tenant,omitempty"`
	Plan       string       `json:"plan"`
	Currency   string       `json:"currency"`
	Total      string       `json:"total"`
	TotalMinor int64        `json:"total_minor"`
	Lines      []price.Line `json:"lines"`
}

func quoteCommand(out *printer) *cobra.Command {
	var path, on string
	var q quote
	cmd := &cobra.Command{
		Use:   "quote --config FILE (--plan NAME | --tenant NAME) [METER=QUANTITY]...",
		Short: "Price a month of a given usage, with no engines",
		Long: `Price a month of a given usage, with no engines.

A meter's quantity goes to every charge on that meter. To give one charge a quantity of its own, name it or its code instead.
A charge with a where takes its quantity only in that way.

A quote for a tenant has its contract's prices and discounts. It leaves out a commitment, which depends on other months.`,
		Example: `  tollbook bill quote --config tollbook.yaml --plan team units=250000 Exports=12`,
		RunE: func(_ *cobra.Command, args []string) error {
			if (q.Plan == "") == (q.Tenant == "") {
				return usageError("give either --plan or --tenant")
			}
			month, err := q.terms(out, path, cmp.Or(on, time.Now().UTC().Format(time.DateOnly)))
			if err != nil {
				return err
			}
			if month.Quantities, err = quantitiesOf(out, month.Price.Charges, args); err != nil {
				return err
			}
			if q.Lines, q.TotalMinor, err = price.Lines(month.Price, price.Whole(), month.Quantities, month.Discounts...); err != nil {
				return usageError("%w", err)
			}
			q.Currency, q.Total = month.Price.Currency, price.Format(q.TotalMinor, month.Price.Currency)
			return showQuote(out, q)
		},
	}
	cmd.Flags().StringVar(&path, "config", "", "the config `file`")
	cmd.Flags().StringVar(&q.Plan, "plan", "", "the plan's `name`")
	cmd.Flags().StringVar(&q.Tenant, "tenant", "", "the `name` of a tenant, for its plan and contract")
	cmd.Flags().StringVar(&on, "on", "", "use the price in force on this `date` (default today, in UTC)")
	required(cmd, "config")
	return cmd
}

// terms returns a whole month at the prices of one date, with no usage yet. For a tenant, it fills in the plan.
func (q *quote) terms(out *printer, path, on string) (month price.Part, err error) {
	var date civil.Date
	if err := date.UnmarshalText([]byte(on)); err != nil {
		return month, usageError("--on: %w", err)
	}
	_, cfg, err := readConfig(out, path)
	if err != nil {
		return month, err
	}
	var contract *price.Contract
	if q.Tenant != "" {
		tenant, ok := cfg.Tenants[q.Tenant]
		if !ok {
			return month, usageError("%s has no tenant %.80q", path, q.Tenant)
		}
		q.Plan, contract = tenant.PlanOn(date), tenant.ContractOn(date)
	}
	listed, err := priceOf(out, cfg, path, q.Plan, date)
	return price.Part{Price: contract.Over(listed), Discounts: contract.DiscountsOn(date)}, err
}

func priceOf(out *printer, cfg *rules.Config, path, name string, date civil.Date) (*price.Price, error) {
	plan, ok := cfg.Plans[name]
	if !ok {
		return nil, usageError("%s has no plan %.80q; its plans are %.400q", path, name, slices.Sorted(maps.Keys(cfg.Plans)))
	}
	if len(plan.Price) == 0 {
		return nil, usageError("plan %q has no price", name)
	}
	// A charge that matches no route is only a warning, since the routes may be in another file.
	if snapshot, err := rules.Compile(0, cfg); err == nil {
		if err := snapshot.CheckCharges(name, plan); err != nil {
			out.say("warning: %v", err)
		}
	}
	if p := billing.PriceOn(&plan, date); p != nil {
		return p, nil
	}
	return nil, usageError("plan %q has no price until %s; choose a date with --on", name, plan.Price[0].From)
}

// quantitiesOf returns a quantity for each charge, from arguments such as units=101.
func quantitiesOf(out *printer, charges []price.Charge, args []string) ([]schemas.Quantity, error) {
	given := map[string]schemas.Quantity{}
	for _, arg := range args {
		i := strings.LastIndexByte(arg, '=')
		quantity, err := schemas.ParseQuantity(arg[i+1:])
		if i < 1 || err != nil || quantity.Whole > math.MaxInt64 {
			return nil, usageError("%.80q is not a meter and a number below 2^63, such as units=101", arg)
		}
		key := arg[:i]
		if _, twice := given[key]; twice {
			return nil, usageError("%.80q is given twice", key)
		}
		given[key] = quantity
		if slices.ContainsFunc(charges, func(c price.Charge) bool { return key == c.Counts() || key == c.Name || key == c.Code }) {
			continue
		}
		if !schemas.IsBuiltIn(key) {
			return nil, usageError("no charge of this plan has the meter, name or code %.80q", key)
		}
		out.say("warning: this plan does not charge for %s", key)
	}
	quantities := make([]schemas.Quantity, len(charges))
	for i, c := range charges {
		if _, byMeter := given[c.Counts()]; byMeter && len(c.Where) > 0 {
			return nil, usageError("charge %q prices only some of the %s; give each charge on that meter its quantity by name or code", c.Name, c.Counts())
		}
		for _, key := range []string{c.Counts(), c.Name, c.Code} {
			if quantity, ok := given[key]; ok {
				quantities[i] = quantity
			}
		}
	}
	return quantities, nil
}

func showQuote(out *printer, q quote) error {
	rows, lines := newTable("currency", "kind", "name", "code", "quantity", "unit_price", "amount", "amount_minor"), newLineTable()
	for _, l := range q.Lines {
		rows.add(text(q.Currency), text(l.Kind), text(l.Name), text(l.Code), quantity(l.Quantity), decimal(l.UnitPrice), decimal(l.Amount), number(l.AmountMinor))
		lines.addLine("", "", l)
		lines.addNote(billing.Line{Line: l}.Working())
	}
	lines.addTotal(q.Total, q.Currency)
	return show(out, q, view{rows: rows, text: func(p page) { printLines(p, lines) }})
}
