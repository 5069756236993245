package reconcile

import "testing"

// SortAtMost lowers countsPerSort until the test ends.
func SortAtMost(t *testing.T, counts uint64) {
	usual := countsPerSort
	countsPerSort = counts
	t.Cleanup(func() { countsPerSort = usual })
}
