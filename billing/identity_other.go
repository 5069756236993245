//go:build !linux

package billing

// fileIdentity tells a file from its copies.
func fileIdentity(path string) (string, error) { return inodeIdentity(path) }
