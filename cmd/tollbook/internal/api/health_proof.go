package api

// The part of the fleet's verdict that says whether `tollbook verify` would pass.

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/internal/human"
)

const (
	// verifyWait is how long `verify` gives streams by default. The verdict asks for what was written that long ago, and so need not wait.
	verifyWait = 10 * time.Second
	// proofTries is how often a proof is run if records arrive under it.
	proofTries = 3
	// proofPatience is how long a verdict waits for its proof. The proof goes on, for the next verdict.
	proofPatience = 8 * time.Second
	proofTimeout  = 5 * time.Minute
)

var errStillProving = errors.New("the proof has not ended yet")

// recentProof runs one proof at a time. A slow one also answers for as long again as it took,
// so that watching a large fleet does not keep its warehouse busy.
type recentProof struct {
	prove   func(context.Context) (proof.Proof, error)
	running singleflight.Group
	slow    atomic.Pointer[keptProof]
}

type keptProof struct {
	proof.Proof
	err     error
	expires time.Time
}

func (r *recentProof) get(ctx context.Context) (proof.Proof, error) {
	if kept := r.slow.Load(); kept != nil && time.Now().Before(kept.expires) {
		return kept.Proof, kept.err
	}
	var done keptProof
	select {
	case result := <-r.running.DoChan("", func() (any, error) { return r.run(context.WithoutCancel(ctx)), nil }):
		done = result.Val.(keptProof)
	case <-time.After(proofPatience):
		if done.err = errStillProving; r.slow.Load() != nil && !r.slow.Load().Complete {
			done = *r.slow.Load() // a failure stands until a proof says otherwise
		}
	case <-ctx.Done():
		done.err = ctx.Err()
	}
	return done.Proof, done.err
}

func (r *recentProof) run(ctx context.Context) (done keptProof) {
	ctx, cancel := context.WithTimeout(ctx, proofTimeout)
	defer cancel()
	began := time.Now()
	for range proofTries {
		if done.Proof, done.err = r.prove(ctx); !slices.ContainsFunc(done.Gaps, func(g proof.Gap) bool { return g.Cause == proof.Arriving }) {
			break
		}
	}
	if took := time.Since(began); took > proofPatience {
		done.expires = time.Now().Add(took)
		r.slow.Store(&done)
	} else {
		r.slow.Store(nil)
	}
	return done
}

func proofFindings(result proof.Proof, err error) (findings []Finding) {
	if errors.Is(err, errStillProving) {
		return []Finding{{Amber, "proof", "Whether the records are complete is not known yet, since the proof is still running.", "Ask again in a moment, or run `tollbook verify`."}}
	} else if err != nil {
		return []Finding{{Red, "proof", fmt.Sprint("The records cannot be proven complete: ", err, "."), "Check ClickHouse, and then run `tollbook verify`."}}
	}
	for _, g := range result.Gaps {
		where, accept := "", " To accept the loss: `tollbook streams waive "+g.Stream+" --reason TEXT`."
		if g.Node != "" {
			where = fmt.Sprintf(" of node %q", g.Node)
		}
		f := Finding{Red, "proof", fmt.Sprintf("Stream %s%s is not proven: %s.", g.Stream, where, g.Detail), "`tollbook verify` has the details." + accept}
		switch {
		case g.Cause == proof.Arriving:
			f = Finding{Amber, "proof", "Whether the records are complete is not known, since more kept arriving under the proof.", "Run `tollbook verify`."}
		case g.Stream == "":
			f.Detail, f.Advice = "The records are not proven: "+g.Detail+".", "Run `tollbook verify`."
		case g.Cause == proof.Unrecorded:
			f.Cause, f.Advice = "unrecorded", "They cannot be billed, and their period cannot close."+accept
		case g.Cause == proof.Silent, g.Cause == proof.Missing, g.Cause == proof.MissingSeal:
			f.Advice = "Check that Kafka, a consumer and the node all run, or run an unfinished import again." + accept
		}
		findings = append(findings, f)
	}
	if result.DeadLetters > 0 {
		findings = append(findings, Finding{Amber, "dead_letters", human.Count(result.DeadLetters, "message") + " could not be counted.", "`tollbook deadletters list` says why."})
	}
	return findings
}
