package simulate

import (
	"cmp"
	"errors"
	"maps"
	"slices"

	"github.com/tollbook/tollbook/enforcer/allocator"
)

var errDiskFull = errors.New("the disk is full")

// journal stands for a node's standby file.
type journal struct {
	rights      map[allocator.ShardID]allocator.HeldRight
	withdrawals map[allocator.Key]allocator.Withdrawal
	debts       map[allocator.Key]allocator.Spend
	// full refuses new entries.
	full bool
}

func newJournal() *journal {
	return &journal{
		rights: map[allocator.ShardID]allocator.HeldRight{}, withdrawals: map[allocator.Key]allocator.Withdrawal{}, debts: map[allocator.Key]allocator.Spend{},
	}
}

func put[K comparable, V any](j *journal, entries map[K]V, key K, value V, keep bool) error {
	switch _, found := entries[key]; {
	case !keep:
		delete(entries, key)
	case j.full && !found:
		return errDiskFull
	default:
		entries[key] = value
	}
	return nil
}

func (j *journal) PutRight(r allocator.HeldRight) error {
	return put(j, j.rights, r.Shard, r, r.ID != 0)
}
func (j *journal) PutDebt(d allocator.Spend) error { return put(j, j.debts, d.Key, d, d.Amount != 0) }
func (j *journal) PutWithdrawal(w allocator.Withdrawal) error {
	return put(j, j.withdrawals, w.Key, w, w.UpTo != 0)
}

func (j *journal) contents() allocator.Journaled {
	return allocator.Journaled{
		Rights: slices.Collect(maps.Values(j.rights)), Withdrawals: slices.Collect(maps.Values(j.withdrawals)),
		Debts: slices.SortedFunc(maps.Values(j.debts), func(a, b allocator.Spend) int { return compareKeys(a.Key, b.Key) }),
	}
}

// debts counts those in the nodes' journals.
func (f *Fleet) debts() (count int) {
	for _, n := range f.nodes {
		if n.journal != nil {
			count += len(n.journal.debts)
		}
	}
	return count
}

// compareKeys gives maps an order that is the same in every run.
func compareKeys(a, b allocator.Key) int {
	return cmp.Or(cmp.Compare(a.ID.Hi, b.ID.Hi), cmp.Compare(a.ID.Lo, b.ID.Lo), cmp.Compare(a.Period, b.Period))
}
