// Package envoy answers Envoy's rate limit service, version 3, with a gateway's
// decisions, and takes the requests' outcomes by Envoy's access log service. It is a package apart so that the gateway links no gRPC.
//
// Each call is one request, decided and recorded as [gateway.Checker.Check]
// describes. These descriptor entries say what the request is, in one descriptor
// or spread over several. Other entries, the domain and limit overrides are ignored.
//
//	method, path, host  :method, :path and :authority
//	key, authorization  X-Api-Key and Authorization
//	header:NAME         another header that keys are read from
//	key_headers         the key headers that Envoy sends, with commas; by default those two
//	any_host            present if every host goes to the same upstream
//	preflights          present if Envoy answers 204 where the status is that; a preflight's headers come as header:NAME
//	content_type        Content-Type, so that a gRPC call is refused with a gRPC status
//	remote_address      the client's address
//	tenant              a tenant that Envoy has authenticated
//	outcomes            present if Envoy sends its access log here, with the answer's dynamic metadata
//
// The protocol can only pass a request or call it over its limit. So every refusal
// is OVER_LIMIT, and the status that the client should get is "status" in the dynamic
// metadata. None is a gRPC error, which an Envoy that fails open would take for consent.
//
// For the upstream, an allowed request's metadata has the caller's headers in "identity", and in "withhold" the names of those to remove.
//
// A request costs what its route does: a hits_addend other than 1 is refused.
package envoy

import (
	"cmp"
	"context"
	"maps"
	"math"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	als "github.com/envoyproxy/go-control-plane/envoy/service/accesslog/v3"
	rls "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/peer"
	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/proxylog"
	"github.com/tollbook/tollbook/enforcer/gateway/rpcstatus"
	"github.com/tollbook/tollbook/enforcer/rules"
)

const (
	// maxMessageBytes is well above a batch of log entries, each of which may
	// repeat the 60 KiB of headers that Envoy takes by default.
	maxMessageBytes  = 4 << 20
	maxHeaderBytes   = 64 << 10
	maxStreams       = 1024 // on each connection
	handshakeTimeout = 10 * time.Second
)

// NewServer returns a gRPC server that offers both services. Its Stop waits until every call has its record.
// Run its GracefulStop at the same time as the gateway's Shutdown, which ends the streams of outcomes.
func NewServer(g *gateway.Gateway) *grpc.Server {
	server := grpc.NewServer(
		grpc.MaxRecvMsgSize(maxMessageBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.MaxConcurrentStreams(maxStreams),
		grpc.ConnectionTimeout(handshakeTimeout),
		// By default gRPC hangs up on pings under 5 minutes apart, which is any connection_keepalive of Envoy's.
		grpc.KeepaliveEnforcementPolicy(keepalive.EnforcementPolicy{MinTime: time.Millisecond, PermitWithoutStream: true}),
		grpc.WaitForHandlers(true),
		grpc.Creds(newBacklogCredentials()),
		grpc.ForceServerCodec(codec{}),
	)
	rls.RegisterRateLimitServiceServer(server, &service{checker: g.NewChecker()})
	als.RegisterAccessLogServiceServer(server, &accessLog{gateway: g, relayer: proxylog.NewRelayer(g)})
	g.OpenChannel(gateway.AccessLogService, func() error { return nil })
	return server
}

type service struct {
	rls.UnimplementedRateLimitServiceServer
	checker *gateway.Checker
}

func (s *service) ShouldRateLimit(ctx context.Context, req *rls.RateLimitRequest) (*rls.RateLimitResponse, error) {
	q := question(req)
	q.GaveUp = func() bool { return ctx.Err() != nil }
	if p, ok := peer.FromContext(ctx); ok {
		q.Peer, q.AskedAt = addressOf(p.Addr).Addr(), addressOf(p.LocalAddr)
		awaitBacklog(ctx, p)
	}
	return response(s.checker.Check(q), len(req.GetDescriptors())), nil
}

// addressOf returns no address for a Unix socket, which therefore has no trust.
func addressOf(address net.Addr) netip.AddrPort {
	if tcp, ok := address.(*net.TCPAddr); ok {
		return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
	}
	return netip.AddrPort{}
}

func question(req *rls.RateLimitRequest) gateway.Question {
	// In the request, though not in a descriptor, 0 stands for 1.
	q := gateway.Question{Header: http.Header{}, KeyHeaders: rules.DefaultKeyHeaders(), Weighted: req.GetHitsAddend() > 1}
	for _, descriptor := range req.GetDescriptors() {
		if hits := descriptor.GetHitsAddend(); hits != nil && hits.GetValue() != 1 || descriptor.GetIsNegativeHits() {
			q.Weighted = true
		}
		for _, entry := range descriptor.GetEntries() {
			switch value := entry.GetValue(); entry.GetKey() {
			case "method":
				q.Method = value
			case "path":
				q.Target = value
			case "host":
				q.Host = value
			case "tenant":
				q.Tenant = value
			case "key":
				q.Header.Set("X-Api-Key", value)
			case "authorization":
				q.Header.Set("Authorization", value)
			case "remote_address":
				q.Header.Set("X-Forwarded-For", value)
			case "key_headers":
				q.KeyHeaders = strings.Split(value, ",")
			case "content_type":
				q.GRPC = rpcstatus.IsGRPC(value)
			case "any_host":
				q.AnyHost = true
			case "preflights":
				q.Preflights = true
			case "outcomes":
				q.Outcomes = gateway.AccessLogService
			default:
				if name, ok := strings.CutPrefix(entry.GetKey(), "header:"); ok {
					q.Header.Set(name, value)
				}
			}
		}
	}
	return q
}

func response(a gateway.Answer, descriptors int) *rls.RateLimitResponse {
	res := &rls.RateLimitResponse{OverallCode: rls.RateLimitResponse_OK}
	if a.Status == http.StatusOK {
		res.RequestHeadersToAdd = []*corev3.HeaderValue{{Key: "x-request-id", Value: a.Header.Get("X-Request-Id")}}
		res.DynamicMetadata = &structpb.Struct{Fields: upstreamMetadata(a)}
	} else {
		res.OverallCode, res.RawBody = rls.RateLimitResponse_OVER_LIMIT, a.Body
		res.DynamicMetadata = &structpb.Struct{Fields: map[string]*structpb.Value{"status": structpb.NewStringValue(strconv.Itoa(a.Status))}}
	}
	if a.OutcomeToken != "" {
		maps.Copy(res.DynamicMetadata.Fields, outcomeMetadata(a).Fields)
	}
	if a.Status == http.StatusOK && a.Header.Get("Vary") != "" { // the service has cors, so Envoy must drop the upstream's
		res.DynamicMetadata = cmp.Or(res.DynamicMetadata, &structpb.Struct{Fields: map[string]*structpb.Value{}})
		res.DynamicMetadata.Fields["cors"] = structpb.NewBoolValue(true)
	}
	for _, name := range slices.Sorted(maps.Keys(a.Header)) {
		if name != "Content-Length" { // Envoy adds its own
			res.ResponseHeadersToAdd = append(res.ResponseHeadersToAdd, &corev3.HeaderValue{Key: strings.ToLower(name), Value: a.Header[name][0]})
		}
	}

	// The protocol wants a status for each descriptor. They describe one request, so they share one.
	status := &rls.RateLimitResponse_DescriptorStatus{Code: res.OverallCode}
	if l := a.Tightest; l != nil {
		status.CurrentLimit = &rls.RateLimitResponse_RateLimit{Name: l.Name, RequestsPerUnit: saturate(l.Quota), Unit: units[l.Window]}
		status.LimitRemaining, status.DurationUntilReset = saturate(min(l.Remaining, l.Quota)), durationpb.New(l.Reset)
	}
	res.Statuses = slices.Repeat([]*rls.RateLimitResponse_DescriptorStatus{status}, descriptors)
	return res
}

// upstreamMetadata tells the snippet's Lua filter how to edit the request. RequestHeadersToAdd would not do:
// Envoy adds those to a client's own, which an older snippet does not drop.
func upstreamMetadata(a gateway.Answer) map[string]*structpb.Value {
	identity := map[string]*structpb.Value{}
	for name, values := range a.Identity {
		identity[strings.ToLower(name)] = structpb.NewStringValue(values[0])
	}
	return map[string]*structpb.Value{
		"identity": structpb.NewStructValue(&structpb.Struct{Fields: identity}),
		"withhold": structpb.NewStringValue(strings.ToLower(strings.Join(a.Withheld, ","))),
	}
}

const day = 24 * time.Hour

// units are the windows that the protocol can name. Any other is UNKNOWN, its zero.
var units = map[time.Duration]rls.RateLimitResponse_RateLimit_Unit{
	time.Second: rls.RateLimitResponse_RateLimit_SECOND,
	time.Minute: rls.RateLimitResponse_RateLimit_MINUTE,
	time.Hour:   rls.RateLimitResponse_RateLimit_HOUR,
	day:         rls.RateLimitResponse_RateLimit_DAY,
}

// saturate fits a figure to the protocol's 32 bits. The headers have it whole.
func saturate(n uint64) uint32 { return uint32(min(n, math.MaxUint32)) }
