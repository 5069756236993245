package testengines

import (
	"net"
	"testing"
)

func TestNoAddressIsGivenTwice(t *testing.T) {
	given := map[string]bool{}
	for range 400 { // without claims, about 16 of these would repeat
		addr := FreeAddr(t)
		if given[addr] {
			t.Fatalf("%s was given twice", addr)
		}
		given[addr] = true
		server, err := net.Listen("tcp", addr)
		must(t, err)
		must(t, server.Close())
	}
}
