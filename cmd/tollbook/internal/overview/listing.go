package overview

import (
	"slices"
	"strconv"
	"strings"
)

// Listing picks a page of a list that is filtered and sorted over all its rows.
type Listing struct {
	// Search is words that a row's names, ids or number must have, whatever their case, accents or spaces.
	Search string
	// Sort is a column's name, after a minus sign for descending order. Ties keep the list's own order.
	Sort          string
	Offset, Limit int
}

// Paged says how much of a list a page has.
type Paged struct {
	Matched int    `json:"matched" doc:"The rows that pass the filters, on all pages."`
	Next    string `json:"next,omitempty"`
}

// pageOf returns the page of the rows that pass keep. It leaves rows as they are, since other requests share them.
func pageOf[Row any](l Listing, rows []Row, keep func(*Row) bool, orders map[string]func(a, b *Row) int) ([]Row, Paged) {
	var kept []int
	for i := range rows {
		if keep(&rows[i]) {
			kept = append(kept, i)
		}
	}
	column, descending := strings.CutPrefix(l.Sort, "-")
	if order := orders[column]; order != nil {
		slices.SortFunc(kept, func(a, b int) int {
			switch n := order(&rows[a], &rows[b]); {
			case n == 0:
				return a - b
			case descending:
				return -n
			default:
				return n
			}
		})
	}
	page, paged := []Row{}, Paged{Matched: len(kept)}
	if kept = kept[min(l.Offset, len(kept)):]; len(kept) > l.Limit {
		kept, paged.Next = kept[:l.Limit], strconv.Itoa(l.Offset+l.Limit)
	}
	for _, i := range kept {
		page = append(page, rows[i])
	}
	return page, paged
}

// passes reports whether a value passes a filter, which is empty to let all through.
func passes[S ~string](filter, value S) bool { return filter == "" || filter == value }
