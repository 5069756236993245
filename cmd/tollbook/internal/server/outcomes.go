package server

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/proxylog"
)

// outcomePort is a UDP port at which outcomes arrive, or why it could not be opened. It has neither if it is not wanted.
type outcomePort struct {
	conn *net.UDPConn
	err  error
}

// listenForOutcomes opens the UDP port that has the address of a listener, which may be nil.
// The kernel keeps what arrives while the rest of the process starts.
func (g *gatewayRole) listenForOutcomes(beside *port) outcomePort {
	if beside == nil {
		return outcomePort{}
	}
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(beside.Addr().(*net.TCPAddr).AddrPort()))
	if err != nil {
		g.opts.Logger.Error("outcomes cannot be taken from nginx or from other gateways", "error", err)
		return outcomePort{err: fmt.Errorf("the proxy sends outcomes by syslog, but the gateway cannot take them: %w", err)}
	}
	g.onClose(conn.Close)
	return outcomePort{conn: conn}
}

// takeOutcomes starts to read the proxies' logs. Call it before the listeners are served, so that it stops after them.
func (g *gatewayRole) takeOutcomes() {
	for _, port := range []outcomePort{g.syslog, g.relayed} {
		if port.conn != nil {
			g.background(func(ctx context.Context) error {
				return proxylog.ServeSyslog(ctx, g.node.Gateway, port.conn, g.opts.Logger)
			})
		}
	}
	if g.forwardAuth != nil {
		g.node.OpenChannel(gateway.Syslog, func() error { return g.syslog.err })
	}

	var followers []*proxylog.Follower
	for _, path := range g.opts.OutcomeLogs {
		follower := proxylog.Follow(g.node.Gateway, path, g.opts.Logger)
		followers = append(followers, follower)
		g.background(func(ctx context.Context) error {
			follower.Run(ctx)
			return nil
		})
	}
	if len(followers) > 0 {
		// A question does not say which file its proxy writes, so all must be readable.
		g.node.OpenChannel(gateway.LogFile, func() (err error) {
			for _, follower := range followers {
				err = errors.Join(err, follower.Fault())
			}
			return err
		})
	}
}

func outcomeMetrics(send sender, c gateway.OutcomeCounts) {
	send(gauge, "outcomes_awaited", "Requests served by another proxy, whose outcomes have not come from its log.", float64(c.Awaited), nil)
	send(gauge, "outcomes_overdue", "Those of them that are more than two minutes old.", float64(c.Overdue), nil)
	send(counter, "outcomes_received_total", "Awaited outcomes that came.", float64(c.Received), nil)
	send(counter, "outcomes_lost_total", "Awaited outcomes that were given up on, or could not be recorded. Their requests are not billed.", float64(c.Lost), nil)
}
