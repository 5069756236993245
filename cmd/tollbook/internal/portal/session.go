package portal

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/http"
	"regexp"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control/store"
)

var errForged = trouble{http.StatusForbidden, "That form came from another site, or from an earlier session, so nothing was done."}

// cookieName differs by listener, since a browser sends a host's cookies to all of its ports.
func (s *site) cookieName() string {
	if s.gate != nil {
		return "tollbook_tenant"
	}
	return "tollbook_session"
}

// setCookie is Lax, because a Strict cookie would not be sent at the end of a link from the company's site.
func (s *site) setCookie(v *visit, secret string, seconds int) {
	http.SetCookie(v.w, &http.Cookie{
		Name: s.cookieName(), Value: secret, Path: root, MaxAge: seconds, HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: v.r.TLS != nil || v.r.Header.Get("X-Forwarded-Proto") == "https" || s.gate != nil && strings.HasPrefix(s.PortalURL, "https:"),
	})
}

func (s *site) secretOf(r *http.Request) string {
	if cookie, err := r.Cookie(s.cookieName()); err == nil {
		return cookie.Value
	}
	return ""
}

// admits reports whether a role has pages on this listener.
func (s *site) admits(role store.Role) bool {
	return role == api.Tenant || s.gate == nil && role != api.Node
}

// admit takes the outcome of checking a session, a link or a token, and passes the visit through the gate.
func (s *site) admit(v *visit, grant store.Grant, err error) (valid bool, _ error) {
	if err != nil && !errors.Is(err, signin.ErrInvalid) && !errors.Is(err, store.ErrNotFound) {
		return false, err
	}
	valid = err == nil && s.admits(grant.Role)
	if !valid {
		grant = store.Grant{}
	}
	if s.gate == nil {
		return valid, nil
	}
	ctx, leave, err := s.gate.enter(v.w, v.r, grant.Tenant)
	if err != nil {
		return false, err
	}
	v.ctx, v.leave = ctx, leave
	return valid, nil
}

func (s *site) signedIn(answer page) page {
	return func(v *visit) error {
		secret := s.secretOf(v.r)
		grant, err := s.SignIn.Resume(v.ctx, secret, v.now)
		if valid, err := s.admit(v, grant, err); err != nil {
			return err
		} else if !valid {
			return v.redirect(signInAddress(v, secret != ""))
		}
		mac := hmac.New(sha256.New, []byte(secret))
		mac.Write([]byte("form"))
		v.Who, v.CSRF, v.ctx = grant, hex.EncodeToString(mac.Sum(nil)), api.As(v.ctx, grant)
		if v.r.Method == http.MethodPost && !hmac.Equal([]byte(v.r.PostFormValue("csrf")), []byte(v.CSRF)) {
			return errForged
		}
		return answer(v)
	}
}

func signInAddress(v *visit, ended bool) string {
	var next, why string
	if v.r.Method == http.MethodGet && v.r.URL.Path != root {
		next = v.r.URL.RequestURI()
	}
	if ended {
		why = "ended"
	}
	return v.To("sign-in", "next", next, "why", why)
}

type signInData struct {
	*visit
	Next, Problem string
}

func signInPage(v *visit) error {
	return render(v, "signin", "Sign in", signInData{v, v.Param("next"), ""})
}

func refuseSignIn(v *visit, problem string) error {
	v.Title = "Sign in"
	return renderStatus(v, http.StatusForbidden, "signin", signInData{v, v.r.PostFormValue("next"), problem})
}

// ownPage is where a sign-in may lead, so that it cannot be made to lead to another site.
var ownPage = regexp.MustCompile(`^` + root + `[a-z]+(\?[!-~]*)?$`)

func (s *site) signIn(v *visit) error {
	grant, err := s.Authenticate(v.ctx, strings.TrimSpace(v.r.PostFormValue("token")))
	if valid, err := s.admit(v, grant, err); err != nil {
		return err
	} else if !valid {
		return refuseSignIn(v, "That token cannot sign in here. Check that all of it was copied, or ask for a new one.")
	}
	if next := v.r.PostFormValue("next"); ownPage.MatchString(next) {
		return s.begin(v, grant, next)
	}
	return s.begin(v, grant, root)
}

// enter redirects at once, which takes the ticket out of the address bar.
func (s *site) enter(v *visit) error {
	grant, err := s.SignIn.Check(v.ctx, v.Param("ticket"), v.now)
	if valid, err := s.admit(v, grant, err); err != nil {
		return err
	} else if !valid {
		return refuseSignIn(v, "That link has expired, or is not whole. Go back to where you found it for a new one.")
	}
	return s.begin(v, grant, root)
}

func (s *site) begin(v *visit, grant store.Grant, next string) error {
	if err := s.SignIn.End(v.ctx, s.secretOf(v.r)); err != nil {
		return err
	}
	secret, err := s.SignIn.Begin(v.ctx, signin.Pass{Token: grant.Name, Tenant: grant.Tenant}, v.now)
	if err != nil {
		return err
	}
	s.setCookie(v, secret, int(signin.SessionLife.Seconds()))
	return v.redirect(next)
}

func (s *site) signOut(v *visit) error {
	if err := s.SignIn.End(v.ctx, s.secretOf(v.r)); err != nil {
		return err
	}
	s.setCookie(v, "", -1)
	return v.redirect(root + "sign-in?why=out")
}
