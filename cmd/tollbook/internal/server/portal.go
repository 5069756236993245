package server

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/portal"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
)

func (o *Options) checkPortal() error {
	if o.Portal != "" && !o.has(Control) {
		return fmt.Errorf("%w: --portal is for the control role; add it to --roles", ErrOptions)
	}
	u, err := url.Parse(o.PortalURL)
	if o.PortalURL != "" && (err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || strings.TrimSuffix(o.PortalURL, "/") != u.Scheme+"://"+u.Host) {
		return fmt.Errorf("%w: --portal-url takes a URL with no path, such as https://usage.example.com", ErrOptions)
	}
	return nil
}

// startPortal puts every page beside the API, and the tenants' alone on --portal.
func (s *Server) startPortal(ctx context.Context, routes *http.ServeMux, backend *api.Backend) (err error) {
	if s.opts.Temporary {
		return nil
	}
	if s.signIn, err = signin.Open(ctx, s.control, s.plane.Tokens, s.Token); err != nil {
		return err
	}
	backend.SignIn, backend.PortalURL = s.signIn, s.portalURL()
	portal.Mount(routes, backend)
	if s.opts.Portal == "" {
		return nil
	}
	listener, err := s.listen("--portal", s.opts.Portal, &s.Address.Portal)
	if err != nil {
		return err
	}
	backend.PortalURL = s.portalURL()
	s.serveAdmin(listener, portal.Public(routes, backend))
	return nil
}

// portalURL is where tenants reach the portal, or "" if that is the admin address.
func (s *Server) portalURL() string {
	return cmp.Or(strings.TrimSuffix(s.opts.PortalURL, "/"), s.Address.Portal)
}

// PortalLink returns a URL that signs in as a tenant, or as the admin if tenant is "".
// It lasts for life, which is at most [signin.MaxLinkLife].
func (s *Server) PortalLink(ctx context.Context, tenant string, life time.Duration) (string, error) {
	if s.signIn == nil {
		return "", errors.New("only a server with the control role has a portal")
	}
	origin := s.Address.Admin
	if tenant != "" {
		origin = cmp.Or(s.portalURL(), origin)
	}
	path, err := s.signIn.SignLink(ctx, signin.Identity{Token: signin.BuiltInAdmin, Tenant: tenant}, time.Now(), life)
	if err != nil {
		return "", err
	}
	return origin + path, nil
}
