package address_test

import (
	"net"
	"net/url"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/internal/address"
)

// FuzzParse wants an escaped password back as it was, and no error to quote one that was not escaped.
func FuzzParse(f *testing.F) {
	f.Add("p/a?s#s@%", "a:9000,[::1]/db?secure=true")
	f.Add("", "a, b")
	f.Fuzz(func(t *testing.T, password, rest string) {
		if _, err := address.Parse("tcp://me:hunter2" + password + "@" + rest); err != nil && strings.Contains(err.Error(), "hunter2") {
			t.Fatal(err)
		}
		a, err := address.Parse("tcp://" + url.UserPassword("me", password).String() + "@" + rest)
		if err != nil || strings.Contains(rest, "@") {
			return
		}
		if a.User != "me" || a.Password != password || len(a.Hosts) == 0 {
			t.Fatalf("%+v", a)
		}
		for _, host := range a.HostPorts("9000") {
			if _, _, err := net.SplitHostPort(host); err != nil {
				t.Fatal(err)
			}
		}
	})
}
