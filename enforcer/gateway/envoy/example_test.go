package envoy_test

import (
	"log"
	"net"

	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/gateway/envoy"
)

var g *gateway.Gateway // with Envoy's address in its trusted_proxies

func Example() {
	listener, err := net.Listen("tcp", "127.0.0.1:8083")
	if err != nil {
		log.Fatal(err)
	}
	if err := envoy.NewServer(g).Serve(listener); err != nil {
		log.Fatal(err)
	}
}
