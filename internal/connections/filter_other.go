//go:build !linux

package connections

import "net"

// ignoreNewConnections needs Linux's socket filters.
func ignoreNewConnections(*net.TCPListener) bool { return false }
