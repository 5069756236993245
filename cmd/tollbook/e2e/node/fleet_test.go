package node_test

import (
	"context"
	"log/slog"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/server"
)

// fleet is all that a service's node talks to: a broker, and a tollbook with the
// consumer and control roles.
type fleet struct {
	url, kafka string
	stop       func()
}

func startFleet(dir, config string) (*fleet, error) {
	broker, err := kfake.NewCluster(kfake.NumBrokers(1))
	if err != nil {
		return nil, err
	}
	s, err := server.Start(context.Background(), server.Options{
		Dir: dir, Roles: []server.Role{server.Consumer, server.Control}, Config: parse(config), Admin: "127.0.0.1:0",
		Kafka: broker.ListenAddrs()[0], AdminToken: adminToken, NodeToken: nodeToken, Logger: slog.New(slog.DiscardHandler),
	})
	if err != nil {
		broker.Close()
		return nil, err
	}
	return &fleet{s.Address.Admin, broker.ListenAddrs()[0], func() { check(s.Close()); broker.Close() }}, nil
}
