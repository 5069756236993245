package server

import (
	"context"
	"crypto/sha256"
	"crypto/tls"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"time"
)

const renewEvery = 2 * time.Second

func (s *Server) loadCertificate() error {
	if s.opts.TLSCert == "" {
		return nil
	}
	pair, err := tls.LoadX509KeyPair(s.opts.TLSCert, s.opts.TLSKey)
	if err != nil {
		return fmt.Errorf("%w: --tls-cert and --tls-key: %w", ErrOptions, err)
	}
	s.certificate.Store(&pair)
	return nil
}

// followCertificate takes up a renewed certificate. While its two files do not
// match, as in the middle of a renewal, the last good one stays in use.
func (s *Server) followCertificate(announce func() error) {
	if s.opts.TLSCert == "" {
		return
	}
	announced := s.certificate.Load()
	s.repeat("renewing the certificate", renewEvery, func(context.Context) error {
		pair, err := tls.LoadX509KeyPair(s.opts.TLSCert, s.opts.TLSKey)
		if err != nil || slices.EqualFunc(pair.Certificate, announced.Certificate, slices.Equal) {
			return err
		}
		s.certificate.Store(&pair)
		if err := announce(); err != nil {
			return err
		}
		announced = &pair
		s.opts.Logger.Info("a new certificate is in use", "expires", pair.Leaf.NotAfter)
		return nil
	})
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
