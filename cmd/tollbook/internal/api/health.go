package api

// The one verdict on a whole installation, and the findings that it rests on.

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tollbook/tollbook/consumers/books"
	"github.com/tollbook/tollbook/consumers/proof"
	"github.com/tollbook/tollbook/consumers/topology"
	"github.com/tollbook/tollbook/enforcer/allocator/leaseserver"
	"github.com/tollbook/tollbook/enforcer/control/nodes"
	"github.com/tollbook/tollbook/internal/human"
)

// Health is how well a fleet is doing, or how grave a finding is.
type Health string

// The states of health, from the worst.
const (
	Red   Health = "red"   // requests fail, go unrecorded or cannot be proven
	Amber Health = "amber" // nothing is lost, but something deserves a look
	Green Health = "green"
)

// Finding is one thing that is wrong, and what to do about it.
type Finding struct {
	Health Health `json:"health" enum:"red,amber"`
	Cause  string `json:"cause" enum:"control_store,warehouse,proof,dead_letters,node_gone,node_problem,no_gateway,spool,unavailable,unrecorded,allocator,shedding,hot_tenant,enforcement"`
	Detail string `json:"detail"`
	Advice string `json:"advice"`
}

// FleetHealth is the verdict on an installation.
type FleetHealth struct {
	Verdict  Health    `json:"verdict" enum:"red,amber,green" doc:"That of the worst finding."`
	Findings []Finding `json:"findings" doc:"The red ones first."`
	// Shedding is nil if the warehouse did not answer.
	Shedding *Shedding `json:"shedding,omitempty"`
}

// Headline is the verdict in a sentence.
func (h FleetHealth) Headline() string {
	switch h.Verdict {
	case Red:
		return "Something is failing"
	case Amber:
		return "Working, with " + human.Count(len(h.Findings), "warning")
	}
	return "All is well"
}

// ControlStoreDown is the verdict when the control store does not answer, since nothing else can then be known.
func ControlStoreDown(detail string) FleetHealth {
	return judge([]Finding{{Red, "control_store", detail,
		"Check PostgreSQL, or the disk of the data directory. Gateways go on with the configuration that they have, but take no change, and nothing is verified."}})
}

const (
	// storePatience is how long a store gets to answer before it counts as down.
	storePatience = 5 * time.Second
	// namedPerCause bounds the findings of one cause, so that a thousand failing nodes do not hide another.
	namedPerCause = 5
)

type healthHandler struct {
	*Backend
	hot    *hotCache
	proofs *recentProof
}

func mountHealth(r *router, b *Backend, hot *hotCache) {
	h := healthHandler{b, hot, &recentProof{prove: func(ctx context.Context) (proof.Proof, error) {
		return b.Keeper.Prover.ProveAsOf(ctx, books.AllTime(), b.Now().Add(-verifyWait), 0)
	}}}
	handle(r, inOutage(operation("GET /fleet", "Give one verdict on the whole installation, with its causes")), h.check)
}

// check asks every store at once. It does not fail: a store that does not answer is a finding.
func (h healthHandler) check(ctx context.Context, _ *struct{}) (FleetHealth, error) {
	proving, stopWaiting := context.WithCancel(ctx)
	defer stopWaiting()
	ofProof := make(chan []Finding, 1)
	go func() { ofProof <- proofFindings(h.proofs.get(proving)) }()

	var asking sync.WaitGroup
	var ofShards, ofNodes []Finding
	var shedding *Shedding
	var hot []books.TenantShare
	var hasAllocators bool
	var controlErr, shedErr error
	ctx, cancel := context.WithTimeout(ctx, storePatience)
	defer cancel()
	asking.Go(func() { ofNodes, hasAllocators, controlErr = h.checkNodes(ctx) })
	asking.Go(func() { ofShards = shardFindings(h.Warehouse.Topology.Status(ctx)) })
	asking.Go(func() { shedding, shedErr = readShedding(ctx, h.Warehouse, h.Now()) })
	asking.Go(func() { hot, _ = h.hot.get(ctx, h.Backend) }) // the other checks say so if the warehouse is down
	asking.Wait()
	if controlErr != nil {
		return ControlStoreDown(fmt.Sprint("The control store does not answer: ", controlErr, ".")), nil
	}
	findings := slices.Concat(ofShards, ofNodes, shedding.findings(), hotFindings(hot, hasAllocators, shedding))
	if warehouseDown := shedErr != nil && judge(ofShards).Verdict == Red; !warehouseDown { // otherwise the proof could only say so again
		findings = append(findings, <-ofProof...)
		if shedErr != nil {
			findings = append(findings, Finding{Amber, "warehouse", fmt.Sprint("What is being shed is not known: ", shedErr, "."), "Check ClickHouse's load."})
		}
	}
	health := judge(findings)
	health.Shedding = shedding
	return health, nil
}

// judge puts findings in order, bounds those of each cause, and gives the verdict.
func judge(findings []Finding) FleetHealth {
	slices.SortStableFunc(findings, func(a, b Finding) int { return cmp.Compare(b.Health, a.Health) }) // "red" sorts after "amber"
	health, total, named := FleetHealth{Verdict: Green, Findings: []Finding{}}, map[string]int{}, map[string]int{}
	for _, f := range findings {
		total[f.Cause]++
	}
	for _, f := range findings {
		if named[f.Cause]++; named[f.Cause] > namedPerCause {
			continue
		}
		if more := total[f.Cause] - namedPerCause; named[f.Cause] == namedPerCause && more > 0 {
			f.Detail += fmt.Sprintf(" Of this kind, %s more are not listed.", human.Number(more))
		}
		health.Findings = append(health.Findings, f)
	}
	if len(findings) > 0 {
		health.Verdict = findings[0].Health
	}
	return health
}

func shardFindings(status topology.Status, err error) (findings []Finding) {
	const advice = "Check ClickHouse; `tollbook shards list` has each host. Records wait in Kafka and the spools meanwhile."
	if err != nil {
		status.Problems = []string{err.Error()}
	}
	for _, problem := range status.Problems {
		findings = append(findings, Finding{Red, "warehouse", "The warehouse has a problem: " + problem + ".", advice})
	}
	for _, shard := range status.Shards {
		if !shard.Usable() {
			findings = append(findings, Finding{Red, "warehouse", fmt.Sprintf("Shard %d of the warehouse is %s: %s.", shard.Number, shard.State, shard.Problem), advice})
			continue
		}
		for _, host := range shard.Hosts {
			if host.Problem != "" {
				findings = append(findings, Finding{Amber, "warehouse", fmt.Sprintf("Shard %d works without %s: %s.", shard.Number, host.Address, host.Problem), "Bring that host back."})
			}
		}
	}
	return findings
}

// checkNodes has the findings that come from the control store alone.
func (h healthHandler) checkNodes(ctx context.Context) (findings []Finding, hasAllocators bool, _ error) {
	_, listed, err := h.Nodes.List(ctx, h.Now())
	if err != nil {
		return nil, false, err
	}
	states, _, err := h.Keeper.Streams.List(ctx, "", len(listed)+1000) // a node's stream that has ended is among the last to
	if err != nil {
		return nil, false, err
	}
	streams := map[string]proof.StreamState{}
	for _, s := range states {
		streams[s.ID] = s
	}
	for _, n := range listed {
		findings = append(findings, nodeFindings(n, streams[n.Stream])...)
	}
	if len(listed) > 0 && !slices.ContainsFunc(listed, func(n nodes.Node) bool { return n.State == nodes.Live || n.State == nodes.Behind }) {
		findings = append(findings, Finding{Amber, "no_gateway", "No gateway is running.", "Start one with `tollbook serve`."})
	}
	allocators, shards, err := leaseserver.State(ctx, h.Control)
	ownerless, uneven := shardWarnings(allocators, shards)
	for _, warning := range ownerless {
		findings = append(findings, Finding{Red, "allocator", warning + ".", "Start an allocator or a control process. Until then limits follow their fail modes."})
	}
	for _, warning := range uneven {
		findings = append(findings, Finding{Amber, "allocator", "An " + warning + ".", "Give its allocator more CPU, or lower that tenant's or rule's rate."})
	}
	if !h.Switches.State(ctx).On {
		findings = append(findings, Finding{Amber, "enforcement", "Enforcement is off, so no limit refuses anything.", "Turn it on with `tollbook enforce on`."})
	}
	return findings, len(allocators) > 0, err
}

// nodeFindings judges a node by its last report. stream is empty if the node's has not registered.
func nodeFindings(n nodes.Node, stream proof.StreamState) (findings []Finding) {
	const mendSpool = "Check Kafka, the consumers and the node's disk, so that its spool is delivered. A larger `--spool-size` gains time."
	add := func(health Health, cause, what, advice string) {
		findings = append(findings, Finding{health, cause, fmt.Sprintf("Node %q %s", n.Name, what), advice})
	}
	if n.State == nodes.Gone && !stream.Ended && !stream.Waived {
		add(Red, "node_gone", "is gone: it has not reported since "+time.UnixMicro(n.SeenUS).UTC().Format(time.RFC3339)+".",
			"Start it again on the same directory, or mend its network. If its disk is lost: `tollbook streams waive "+n.Stream+" --reason TEXT`.")
	}
	if n.State == nodes.Gone || n.State == nodes.Stopped {
		return findings
	}
	if n.Trouble.Unavailable > 0 {
		add(Red, "unavailable", fmt.Sprintf("answers 503, to %s so far: “%s”", human.Count(n.Trouble.Unavailable, "request"), n.Trouble.WhyUnavailable),
			"Mend the cause that it gives. This clears 30 s after the last such answer.")
	}
	if n.Trouble.SpoolFull {
		add(Red, "spool", "can record no more requests: its spool is full, or its disk has failed.", mendSpool)
	} else if 2*n.SpoolUsedBytes > n.SpoolMaxBytes {
		add(Amber, "spool", "has filled over half of its spool.", mendSpool)
	}
	if n.Trouble.Unrecorded > stream.Unrecorded { // once they are verified, the proof names them
		add(Red, "unrecorded", fmt.Sprintf("has served %s with no record, which cannot be billed.", human.Count(n.Trouble.Unrecorded, "request")), mendSpool)
	}
	if n.Problem != "" {
		add(Red, "node_problem", "reports a problem: "+n.Problem+".", "Its log has more, and `tollbook doctor` checks its engines.")
	}
	return findings
}

// hotFindings warns of a heavy tenant where its load falls on one allocator, or where others are shed beside it.
func hotFindings(hot []books.TenantShare, hasAllocators bool, shedding *Shedding) (findings []Finding) {
	for _, t := range heavyTenants(hot) {
		detail := "A " + hotWarning(t)
		if shedding != nil && slices.ContainsFunc(shedding.Tenants, func(shed ShedTenant) bool { return shed.Tenant != t.Tenant }) {
			findings = append(findings, Finding{Amber, "hot_tenant", detail + ", while others were shed.", "Limit its rate with a rule, or raise the service's capacity."})
		} else if hasAllocators {
			findings = append(findings, Finding{Amber, "hot_tenant", detail + ", all of which one allocator counts.", "Watch that allocator's CPU, or limit the tenant's rate with a rule."})
		}
	}
	return findings
}
