package enforcer

import (
	"maps"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/price"
	"github.com/tollbook/tollbook/schemas"
)

// maxCombinations bounds the values of dimensions that are tried. Past it, all charges are taken to apply at once.
const maxCombinations = 4096

// costing is a tariff as it prices one route.
type costing struct {
	rates []routeRate
	// groups has each largest set of rates, by index, that one response's dimensions can match together.
	groups [][]int
}

type routeRate struct {
	*price.Rate
	charge int // its index in the tariff
	meter  int // its index in the route's meters, or -1 if the quantity is known at the decision
	// input is 1, 2 or 3 for the meters among which a model's input is divided, and otherwise 0.
	input int
}

var inputMeters = []string{rules.MeterInputTokens, rules.MeterCachedInputTokens, rules.MeterCacheWriteTokens}

func (s *routeState) costing(tariff *rules.Tariff, endpoint *rules.Endpoint) *costing {
	if c, ok := s.costings.Load(tariff); ok {
		return c.(*costing)
	}
	c := new(costing)
	for i := range tariff.Rates {
		if r := &tariff.Rates[i]; endpoint.Prices(r) {
			rate := routeRate{Rate: r, charge: i, meter: -1}
			if r.Of == "" {
				rate.meter = s.index(r.Counts())
			}
			if rate.meter >= 0 && s.meters[rate.meter].ByUsage {
				rate.input = slices.Index(inputMeters, r.Counts()) + 1
			}
			c.rates = append(c.rates, rate)
		}
	}
	c.group()
	s.costings.Store(tariff, c)
	return c
}

// group finds the groups by trying each value that some charge names. A pattern's value is one that only its prefixes match.
func (c *costing) group() {
	values, all := map[string][]string{}, make([]int, len(c.rates))
	for i, r := range c.rates {
		all[i] = i
		for dimension, patterns := range r.Where {
			for _, pattern := range patterns {
				values[dimension] = append(values[dimension], strings.Replace(pattern, "*", "\x00", 1))
			}
		}
	}
	combinations := []map[string]string{{}}
	for dimension, named := range values {
		slices.Sort(named)
		if named = slices.Compact(named); len(combinations)*len(named) > maxCombinations {
			c.groups = [][]int{all}
			return
		}
		var longer []map[string]string
		for _, combination := range combinations {
			for _, value := range named {
				combination[dimension] = value
				longer = append(longer, maps.Clone(combination))
			}
		}
		combinations = longer
	}
	for _, combination := range combinations {
		c.groups = append(c.groups, slices.DeleteFunc(slices.Clone(all), func(i int) bool {
			return !c.rates[i].Where.Matches(func(name string) string { return combination[name] })
		}))
	}
	slices.SortFunc(c.groups, slices.Compare)
	c.groups = slices.CompactFunc(c.groups, slices.Equal)
}

// most returns the most ticks that a request can cost, given the most that it can use of each rate. If inputIsShared,
// the input meters together use no more than each of them can.
func (c *costing) most(quantities []uint64, inputIsShared bool) (ticks uint64) {
	for _, group := range c.groups {
		var sums [4]uint64 // by input
		for _, i := range group {
			r := &c.rates[i]
			sums[r.input] = min(sums[r.input]+r.Cost(schemas.Whole(quantities[i])), schemas.MaxQuantity)
		}
		if inputIsShared {
			ticks = max(ticks, sums[0]+max(sums[1], sums[2], sums[3]))
		} else {
			ticks = max(ticks, sums[0]+sums[1]+sums[2]+sums[3])
		}
	}
	return min(ticks, schemas.MaxQuantity)
}

// quantity returns how much of the rate's charge a record uses. A value of a dimension counts as new each time.
func (r *routeRate) quantity(record *schemas.Record) schemas.Quantity {
	switch meter := r.Counts(); {
	case len(r.Where) > 0 && !r.Where.Matches(func(name string) string { return record.Dimensions[name] }):
		return schemas.Quantity{}
	case r.Of != "":
		return schemas.Whole(uint64(min(len(record.Dimensions[r.Of]), 1)))
	case meter == schemas.MeterUnits:
		return schemas.Whole(record.Units)
	case meter == schemas.MeterRequests:
		return schemas.Whole(1)
	case meter == schemas.MeterBytes:
		return schemas.Whole(record.Bytes)
	default:
		return record.Meters[meter]
	}
}
