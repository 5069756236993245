package accesslog

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"slices"
)

// sortLimits bound the memory of a sort.
type sortLimits struct {
	runBytes int // of entries and their keys, sorted in memory at once
	fanIn    int // runs merged at once, with two blocks in memory each
}

var defaultSortLimits = sortLimits{runBytes: 32 << 20, fanIn: 256}

// ByTime yields every request in the buffer in order of TimeUS, on the terms of
// [File.Entries]. Requests of one file with the same time keep their order.
// Between files their content decides, never the order in which they were added.
//
// It is an external merge sort. Before the first request it calls progress now
// and then with the number sorted so far.
func (b *Buffer) ByTime(ctx context.Context, progress func(sorted uint64)) iter.Seq2[*Entry, error] {
	return func(yield func(*Entry, error) bool) {
		var e Entry
		err := b.sorted(ctx, progress, func(encoded string) error {
			if e.decode(encoded); !yield(&e, nil) {
				return errStopped
			}
			return nil
		})
		if err != nil && !errors.Is(err, errStopped) {
			yield(nil, err)
		}
	}
}

var errStopped = errors.New("the caller left the loop")

func (b *Buffer) sorted(ctx context.Context, progress func(uint64), emit func(string) error) error {
	s, err := newScratch(b.dir)
	if err != nil {
		return err
	}
	defer func() { _ = s.file.Close() }() // nothing in it is needed again
	runs, err := b.writeRuns(ctx, s, progress)
	if err != nil {
		return err
	}
	for len(runs) > b.sort.fanIn {
		var longer []extent
		for group := range slices.Chunk(runs, b.sort.fanIn) {
			w := s.writer()
			if err := merge(ctx, group, func(encoded string) error { return addEntry(w, encoded) }); err != nil {
				return err
			}
			run, err := w.finish()
			if err != nil {
				return err
			}
			longer = append(longer, run)
		}
		runs = longer
	}
	return merge(ctx, runs, emit)
}

// writeRuns cuts the files, one after another, into sorted runs.
func (b *Buffer) writeRuns(ctx context.Context, s *scratch, progress func(uint64)) ([]extent, error) {
	type item struct {
		timeUS  int64
		order   int
		encoded string
	}
	const itemBytes = 32
	var (
		runs   []extent
		items  []item
		held   int
		sorted uint64
	)
	spill := func() error {
		slices.SortFunc(items, func(a, b item) int {
			if a.timeUS != b.timeUS {
				return cmp.Compare(a.timeUS, b.timeUS)
			}
			return a.order - b.order
		})
		w := s.writer()
		for i := range items {
			if err := addEntry(w, items[i].encoded); err != nil {
				return err
			}
		}
		run, err := w.finish()
		sorted += uint64(len(items))
		progress(sorted)
		clear(items) // lets go of the blocks that they point into
		runs, items, held = append(runs, run), items[:0], 0
		return err
	}
	files := slices.SortedFunc(slices.Values(b.files), func(a, b *File) int {
		return cmp.Or(cmp.Compare(a.FromUS, b.FromUS), cmp.Compare(a.ToUS, b.ToUS), cmp.Compare(a.digest, b.digest))
	})
	for _, f := range files {
		c := cursor{extent: f.extent}
		for c.next(ctx) {
			items = append(items, item{timeOf(c.encoded), len(items), c.encoded})
			if held += itemBytes + len(c.encoded); held < b.sort.runBytes {
				continue
			}
			if err := spill(); err != nil {
				return nil, err
			}
		}
		if c.err != nil {
			return nil, c.err
		}
	}
	err := spill()
	return runs, err
}

// merge emits sorted runs as one. On a tie the earlier run goes first.
func merge(ctx context.Context, runs []extent, emit func(string) error) error {
	type head struct {
		timeUS int64
		run    int
	}
	compare := func(a, b head) int { return cmp.Or(cmp.Compare(a.timeUS, b.timeUS), a.run-b.run) }
	cursors := make([]cursor, len(runs))
	// Logs are nearly in order, so the run in front usually stays there, and a
	// sorted slice does less work than a heap.
	var heads []head
	for i := range cursors {
		c := &cursors[i]
		if c.extent = runs[i]; c.next(ctx) {
			heads = append(heads, head{timeOf(c.encoded), i})
		} else if c.err != nil {
			return c.err
		}
	}
	slices.SortFunc(heads, compare)
	for len(heads) > 0 {
		h := heads[0]
		c := &cursors[h.run]
		if err := emit(c.encoded); err != nil {
			return err
		}
		if !c.next(ctx) {
			if c.err != nil {
				return c.err
			}
			heads = heads[1:]
			continue
		}
		h.timeUS = timeOf(c.encoded)
		ahead := 0
		if len(heads) > 1 && compare(heads[1], h) < 0 {
			ahead, _ = slices.BinarySearchFunc(heads[1:], h, compare)
			copy(heads, heads[1:1+ahead])
		}
		heads[ahead] = h
	}
	return nil
}
