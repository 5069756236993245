package engines

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

// address is a connection string with several hosts, which net/url refuses:
//
//	[scheme://][user[:password]@]host[:port][,host[:port]]...[/path][?options]
type address struct {
	scheme, user, password, path string
	hosts                        []string // each with a port, or without one if none was given
	options                      url.Values
}

// The text is never quoted, because a password with an unescaped "/" or "?"
// spills into the other parts.
var errAddress = errors.New("it is not of the form scheme://user:password@host:port,host:port?option=value; " +
	"percent-encode any of / ? # @ % in a password or an option")

func parseAddress(text string) (address, error) {
	var a address
	text = strings.TrimSpace(text)
	if scheme, rest, ok := strings.Cut(text, "://"); ok {
		a.scheme, text = strings.ToLower(scheme), rest
	}
	authority, tail := text, ""
	if i := strings.IndexAny(text, "/?#"); i >= 0 {
		authority, tail = text[:i], text[i:]
	}
	if strings.ContainsAny(tail, "@#") {
		return address{}, errAddress
	}
	at := strings.LastIndexByte(authority, '@') + 1
	u, err := url.Parse("//" + authority[:at] + "host" + tail)
	if err != nil {
		return address{}, errAddress
	}
	if a.options, err = url.ParseQuery(u.RawQuery); err != nil {
		return address{}, errAddress
	}
	a.user, a.path = u.User.Username(), strings.Trim(u.Path, "/")
	a.password, _ = u.User.Password()
	for host := range strings.SplitSeq(authority[at:], ",") {
		if host = strings.TrimSpace(host); host == "" {
			continue
		}
		if _, port, err := net.SplitHostPort(withPort(host, "1")); err != nil || !isPort(port) {
			return address{}, errAddress
		}
		a.hosts = append(a.hosts, host)
	}
	if len(a.hosts) == 0 {
		return address{}, errors.New("it names no host")
	}
	return a, nil
}

// hostPorts returns the hosts, with port added to those that have none.
func (a address) hostPorts(port string) []string {
	hosts := make([]string, len(a.hosts))
	for i, host := range a.hosts {
		hosts[i] = withPort(host, port)
	}
	return hosts
}

// take removes an option and returns its value.
func (a address) take(name string) string {
	defer a.options.Del(name)
	return a.options.Get(name)
}

// takeSwitch is take for an option that is on or off. A bare name is on.
func (a address) takeSwitch(name string, unset bool) (bool, error) {
	if !a.options.Has(name) {
		return unset, nil
	}
	value := a.take(name)
	if value == "" {
		return true, nil
	}
	on, err := strconv.ParseBool(value)
	if err != nil {
		return false, fmt.Errorf("%s must be true or false", name)
	}
	return on, nil
}

func withPort(host, port string) string {
	if strings.Contains(host, ":") && !strings.HasSuffix(host, "]") {
		return host
	}
	return host + ":" + port
}

func isPort(text string) bool {
	port, err := strconv.ParseUint(text, 10, 16)
	return err == nil && port > 0
}

func allLoopback(hostPorts []string) bool {
	return !slices.ContainsFunc(hostPorts, func(hostPort string) bool {
		ip, err := netip.ParseAddrPort(hostPort)
		return !strings.HasPrefix(hostPort, "localhost:") && (err != nil || !ip.Addr().IsLoopback())
	})
}
