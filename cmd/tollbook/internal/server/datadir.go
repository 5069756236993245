package server

import (
	"cmp"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/google/renameio/v2"

	"github.com/tollbook/tollbook/internal/embedded"
)

// externalFile marks a data directory whose books are kept elsewhere.
const externalFile = "external"

// Address is where the server on a data directory listens.
type Address struct {
	V       int    `json:"v"`
	Admin   string `json:"admin"`
	Gateway string `json:"gateway,omitempty"`
	Portal  string `json:"portal,omitempty"`
	// ForwardAuth is a URL like the others. Envoy is a host and port, as gRPC takes them.
	ForwardAuth string `json:"forward_auth,omitempty"`
	Envoy       string `json:"envoy,omitempty"`
	PID         int    `json:"pid"`
	// CertificateSHA256 is set in the data directory's copy, if the server has TLS.
	CertificateSHA256 string `json:"certificate_sha256,omitempty"`
}

// FindAddress returns the address that the server on dir has announced. It is
// only to be trusted while another process holds the directory's lock.
func FindAddress(dir string) (Address, error) {
	var a Address
	text, err := os.ReadFile(filepath.Join(dir, embedded.ServerFile))
	if err != nil {
		return a, err
	}
	return a, json.Unmarshal(text, &a)
}

// FindToken returns the admin token that was generated into dir.
func FindToken(dir string) (string, error) {
	text, err := os.ReadFile(filepath.Join(dir, embedded.TokenFile))
	return strings.TrimSpace(string(text)), err
}

func writeFile(dir, name string, content []byte) error {
	return renameio.WriteFile(filepath.Join(dir, name), append(content, '\n'), 0o600, renameio.WithTempDir(dir))
}

// lockDir takes the data directory until the process closes, and removes the address of an earlier server.
func lockDir(p *process) error {
	lock, err := embedded.Lock(p.opts.Dir)
	if err != nil {
		return err
	}
	p.onClose(lock.Close)
	removeAddress := func() error { return os.RemoveAll(filepath.Join(p.opts.Dir, embedded.ServerFile)) }
	if err := removeAddress(); err != nil {
		return fmt.Errorf("data directory %s cannot be written, as even a command that only reads it needs: %w", p.opts.Dir, err)
	}
	p.onClose(removeAddress)
	return checkEngines(&p.opts)
}

// checkEngines keeps a directory with the stores that it started with. A spool
// that was delivered to the wrong ones would be freed, and lost to the right ones.
func checkEngines(opts *Options) error {
	var external []string
	if opts.ClickHouse != "" || opts.Control != "" {
		external = append(external, "ClickHouse")
	}
	if opts.Fleet() {
		external = append(external, "PostgreSQL")
	}
	now := strings.Join(external, " and ")
	marked, err := os.ReadFile(filepath.Join(opts.Dir, externalFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	before := strings.TrimSpace(string(marked))
	_, err = os.Stat(filepath.Join(opts.Dir, embedded.ControlFile))
	switch hasStore := err == nil; {
	case before == now:
		return nil
	case before == "" && !hasStore:
		return writeFile(opts.Dir, externalFile, []byte(now))
	case opts.Temporary:
		return fmt.Errorf("%w: the books of %s are kept in external %s; give --server, or start `tollbook serve` on it", ErrOptions, opts.Dir, before)
	}
	return fmt.Errorf("%w: the external stores of %s were %s, and now are %s; give the same flags as before, or another --data",
		ErrOptions, opts.Dir, cmp.Or(before, "none"), cmp.Or(now, "none"))
}

// adminToken returns the token that the process was given, or else the data directory's, which it makes the first time.
func adminToken(opts *Options) (string, error) {
	if opts.AdminToken != "" {
		return opts.AdminToken, nil
	}
	token, err := FindToken(opts.Dir)
	if token != "" || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return token, err
	}
	token = rand.Text()
	return token, writeFile(opts.Dir, embedded.TokenFile, []byte(token))
}

// writeAddress tells the commands that use the same data directory where to find this server.
func writeAddress(opts *Options, address Address, certificate *tls.Certificate) error {
	if !opts.usesDir() || opts.Temporary {
		return nil
	}
	if certificate != nil {
		address.CertificateSHA256 = fingerprint(certificate.Leaf.Raw)
	}
	text, err := json.Marshal(address)
	if err != nil {
		return err
	}
	return writeFile(opts.Dir, embedded.ServerFile, text)
}

// hasStreams reports whether an earlier process left something undelivered in a spool.
func hasStreams(spoolDir string) bool {
	entries, _ := os.ReadDir(spoolDir)
	return slices.ContainsFunc(entries, fs.DirEntry.IsDir)
}

func fingerprint(der []byte) string {
	sum := sha256.Sum256(der)
	return hex.EncodeToString(sum[:])
}

// TLS trusts the one certificate that the server has announced. A command finds
// the server at an address of its own machine, which the certificate seldom names.
func (a Address) TLS() *tls.Config {
	return &tls.Config{InsecureSkipVerify: true, VerifyConnection: func(state tls.ConnectionState) error {
		if fingerprint(state.PeerCertificates[0].Raw) != a.CertificateSHA256 {
			return errors.New("its certificate is not the one that the data directory names; if it was just renewed, try again")
		}
		return nil
	}}
}
