package leaseserver

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/sourcegraph/conc/iter"

	"github.com/tollbook/tollbook/enforcer/allocator"
	"github.com/tollbook/tollbook/enforcer/allocator/leasewire"
	"github.com/tollbook/tollbook/internal/client"
)

// PeekPath is where an allocator tells another process what is left of some counts.
const PeekPath = leasewire.Path + "/peek"

// Unknown is what [Server.Peek] gives for a count whose shard has no owner that answers.
const Unknown = -1

const (
	peekTimeout  = 2 * time.Second
	maxPeekBytes = 16 << 20
)

// question is a count in one region. That of a ceiling has no region.
type question struct {
	Region string
	allocator.Count
}

// Peek asks the shards' owners what is left of each count. Each region has its own rates and slots,
// and the answer is then the least.
func (s *Server) Peek(ctx context.Context, counts []allocator.Count, transport client.Transport) ([]int64, error) {
	ctx, cancel := context.WithTimeout(ctx, peekTimeout)
	defer cancel()
	members, shards, err := State(ctx, s.store.db)
	if err != nil {
		return nil, err
	}
	type call struct {
		owner     Member
		questions []question
		places    []int // in counts
	}
	calls := make([]call, len(members))
	left, asked := slices.Repeat([]int64{Unknown}, len(counts)), make([]bool, len(counts))
	for _, row := range shards {
		owner := slices.IndexFunc(members, func(m Member) bool { return m.ID == row.Owner })
		for i := range counts {
			if owner >= 0 && counts[i].Shard() == row.Shard {
				c := &calls[owner]
				c.owner, c.questions, c.places = members[owner], append(c.questions, question{row.Region, counts[i]}), append(c.places, i)
			}
		}
	}
	answers := iter.Mapper[call, []int64]{MaxGoroutines: len(calls)}.Map(calls, func(c *call) []int64 {
		if len(c.questions) == 0 || c.owner.ID == s.self.ID {
			return s.answer(c.questions)
		}
		answer, err := s.askOwner(ctx, transport, c.owner.URL, c.questions)
		if err != nil {
			s.opts.Logger.Debug("an allocator did not say what is left of limits", "allocator", c.owner.Name, "error", err)
			return slices.Repeat([]int64{Unknown}, len(c.questions))
		}
		return answer
	})
	for c, answer := range answers {
		for j, i := range calls[c].places {
			if !asked[i] || answer[j] < left[i] {
				left[i], asked[i] = answer[j], true
			}
		}
	}
	return left, nil
}

func (s *Server) answer(questions []question) []int64 {
	left := slices.Repeat([]int64{Unknown}, len(questions))
	for i, q := range questions {
		s.mu.RLock()
		o := s.owned[placeOf(q.Region, q.Shard())]
		s.mu.RUnlock()
		if o != nil && (q.Limit.Kind != allocator.Rate || q.Limit.Rate > 0 && q.Limit.PerUS > 0) {
			o.with(func(shard *allocator.Shard) { left[i] = shard.Peek(q.Count, s.nowUS()) })
		}
	}
	return left
}

func (s *Server) askOwner(ctx context.Context, transport client.Transport, url string, questions []question) (left []int64, err error) {
	owner, err := transport.New(url, s.token)
	if err != nil {
		return nil, err
	}
	left, err = client.Call[[]int64](ctx, owner, client.Request{Method: http.MethodPost, Path: strings.TrimPrefix(PeekPath, client.Prefix), Body: client.JSON(questions)})
	if err == nil && len(left) != len(questions) {
		err = fmt.Errorf("the answer has %d numbers for %d counts", len(left), len(questions))
	}
	return left, err
}

// ServePeek answers another process's [Server.Peek].
func (s *Server) ServePeek(w http.ResponseWriter, r *http.Request) {
	if allowed, _ := s.authorize(r.Context(), strings.TrimPrefix(r.Header.Get("Authorization"), "Bearer ")); !allowed {
		http.Error(w, "this needs a token with the node role", http.StatusUnauthorized)
		return
	}
	var questions []question
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxPeekBytes)).Decode(&questions); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	_ = json.NewEncoder(w).Encode(s.answer(questions)) // this fails only if the asker has gone
}
