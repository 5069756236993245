package testengines

import (
	"bytes"
	"context"
	_ "embed"
	"net"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
)

//go:embed stripe.py
var stripeProgram string

// Stripe returns the base URL of localstripe, with what stripe.py adds to it. Tests share it, so each makes its own customers.
func Stripe(t testing.TB) (url string) {
	t.Helper()
	Need(t, "localstripe")
	addr, err := sharedStripe()
	must(t, err)
	return "http://" + addr
}

var sharedStripe = sync.OnceValues(func() (addr string, err error) {
	// The command's first line names the Python that has the package.
	path, err := exec.LookPath("localstripe")
	if err != nil {
		return "", err
	}
	script, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	first, _, _ := bytes.Cut(script, []byte("\n"))
	python := strings.Fields(strings.TrimPrefix(string(first), "#!"))

	if addr, err = sharedAddr(); err != nil {
		return "", err
	}
	c := command{args: append(python, "-c", stripeProgram, addr), signal: "KILL", ready: func(ctx context.Context) error {
		conn, err := new(net.Dialer).DialContext(ctx, "tcp", addr)
		if err != nil {
			return err
		}
		return conn.Close()
	}}
	if c.dir, err = sharedDir("stripe"); err != nil {
		return "", err
	}
	return addr, startShared(c)
})
