package server

import (
	"cmp"
	"crypto/rand"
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

func (s *Server) writeFile(name string, content []byte) error {
	return renameio.WriteFile(filepath.Join(s.opts.Dir, name), append(content, '\n'), 0o600, renameio.WithTempDir(s.opts.Dir))
}

func (s *Server) lockDir() error {
	lock, err := embedded.Lock(s.opts.Dir)
	if err != nil {
		return err
	}
	s.onClose(lock.Close)
	withdraw := func() error { return os.RemoveAll(filepath.Join(s.opts.Dir, embedded.ServerFile)) }
	if err := withdraw(); err != nil {
		return fmt.Errorf("data directory %s cannot be written, as even a command that only reads it needs: %w", s.opts.Dir, err)
	}
	s.onClose(withdraw)
	return s.checkEngines()
}

// checkEngines keeps a directory with the stores that it started with. A spool
// that was delivered to the wrong ones would be freed, and lost to the right ones.
func (s *Server) checkEngines() error {
	var external []string
	if s.opts.ClickHouse != "" || s.opts.Control != "" {
		external = append(external, "ClickHouse")
	}
	if s.opts.fleet() {
		external = append(external, "PostgreSQL")
	}
	now := strings.Join(external, " and ")
	marked, err := os.ReadFile(filepath.Join(s.opts.Dir, externalFile))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	before := strings.TrimSpace(string(marked))
	_, err = os.Stat(filepath.Join(s.opts.Dir, embedded.ControlFile))
	switch hasStore := err == nil; {
	case before == now:
		return nil
	case before == "" && !hasStore:
		return s.writeFile(externalFile, []byte(now))
	case s.opts.Temporary:
		return fmt.Errorf("%w: the books of %s are kept in external %s; give --server, or start `tollbook serve` on it", ErrOptions, s.opts.Dir, before)
	}
	return fmt.Errorf("%w: the external stores of %s were %s, and now are %s; give the same flags as before, or another --data",
		ErrOptions, s.opts.Dir, cmp.Or(before, "none"), cmp.Or(now, "none"))
}

func (s *Server) adminToken() (string, error) {
	if s.opts.AdminToken != "" {
		return s.opts.AdminToken, nil
	}
	token, err := FindToken(s.opts.Dir)
	if token != "" || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return token, err
	}
	token = rand.Text()
	return token, s.writeFile(embedded.TokenFile, []byte(token))
}

func (s *Server) announce() error {
	if !s.opts.usesDir() || s.opts.Temporary {
		return nil
	}
	address := s.Address
	if certificate := s.certificate.Load(); certificate != nil {
		address.CertificateSHA256 = fingerprint(certificate.Leaf.Raw)
	}
	text, err := json.Marshal(address)
	if err != nil {
		return err
	}
	return s.writeFile(embedded.ServerFile, text)
}

// spoolHasStreams reports whether a gateway left something undelivered.
func (s *Server) spoolHasStreams() bool {
	entries, _ := os.ReadDir(filepath.Join(s.opts.Dir, embedded.SpoolDir))
	return slices.ContainsFunc(entries, fs.DirEntry.IsDir)
}
