package portal

import (
	"context"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/cmd/tollbook/internal/signin"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

// The fields of the sign-in form.
const tokenField, nextField = "token", "next"

var (
	errForged         = pageError{http.StatusForbidden, "That form came from another site, or from an earlier session, so nothing was done."}
	errNewSession     = pageError{http.StatusConflict, "You have signed in again since this form was shown, so nothing was done yet. Check it, and send it again."}
	errSessionUnknown = pageError{http.StatusServiceUnavailable, "Your session cannot be checked just now, so nothing was done."}
	errOtherAccount   = pageError{http.StatusNotFound, "That link belongs to another account than the one that this browser is signed in to now."}
)

// cookieName differs by listener, since a browser sends a host's cookies to all of its ports.
func cookieName(p *page) string {
	if p.Public() {
		return "tollbook_tenant"
	}
	return "tollbook_session"
}

// setCookie uses SameSite=Lax, because a browser that follows a link from the company's site would not send a Strict cookie.
func setCookie(p *page, secret string, seconds int) {
	http.SetCookie(p.w, &http.Cookie{
		Name: cookieName(p), Value: secret, Path: root, MaxAge: seconds, HttpOnly: true, SameSite: http.SameSiteLaxMode,
		Secure: p.r.TLS != nil || p.r.Header.Get("X-Forwarded-Proto") == "https" || p.Public() && strings.HasPrefix(p.site.PortalURL, "https:"),
	})
}

func sessionSecret(p *page) string {
	if cookie, err := p.r.Cookie(cookieName(p)); err == nil {
		return cookie.Value
	}
	return ""
}

// admit takes the outcome of checking a session, a link or a token, and reports whether
// that may sign in at this listener. Valid or not, the request then waits in the throttle.
func admit(p *page, grant tokens.Grant, err error) (valid bool, _ error) {
	if err != nil && !errors.Is(err, signin.ErrInvalid) && !errors.Is(err, sqlrows.ErrNotFound) {
		return false, err
	}
	if !p.Public() {
		return err == nil && grant.Role != tokens.RoleNode && grant.Role != tokens.RoleIngest && grant.Role != tokens.RoleProvisioner, nil
	}
	if valid = err == nil && grant.Role == tokens.RoleTenant; !valid {
		grant = tokens.Grant{}
	}
	ctx, release, err := p.site.throttle.acquire(p.w, p.r, grant.Tenant)
	if err != nil {
		return false, err
	}
	p.ctx, p.release = ctx, release
	return valid, nil
}

// signedIn serves a page only in a session, and takes a form only with that session's CSRF token.
func signedIn(answer handler) handler {
	return func(p *page) error {
		if _, tooLarge := errors.AsType[*http.MaxBytesError](p.r.ParseForm()); tooLarge {
			return pageError{http.StatusRequestEntityTooLarge, "The form holds more than 256 KiB, so nothing was done."}
		}
		secret := sessionSecret(p)
		grant, err := checkSession(p, secret)
		if valid, err := admit(p, grant, err); err != nil {
			return err
		} else if !valid && p.formPage() != "" {
			return holdForm(p, "Your session has ended, so nothing was done. Sign in again to get back to your form.")
		} else if !valid {
			return p.redirect(signInURL(p, secret != ""))
		}
		mac := hmac.New(sha256.New, []byte(secret))
		mac.Write([]byte("form"))
		p.Who, p.CSRF, p.ctx, p.tenant = grant, hex.EncodeToString(mac.Sum(nil)), api.As(p.ctx, grant), grant.Tenant
		if p.r.Method == http.MethodPost && !hmac.Equal([]byte(p.form(csrfField)), []byte(p.CSRF)) {
			return refuseForeignForm(p)
		}
		if named := p.Param("tenant"); grant.Tenant != "" && named != "" && named != grant.Tenant {
			return errOtherAccount
		}
		return answer(p)
	}
}

// sessionPatience is how long the control store gets to check a session.
const sessionPatience = 10 * time.Second

func checkSession(p *page, secret string) (tokens.Grant, error) {
	ctx, cancel := context.WithTimeout(p.ctx, sessionPatience)
	defer cancel()
	grant, err := p.site.SignIn.CheckSession(ctx, secret, p.now)
	if err == nil || errors.Is(err, signin.ErrInvalid) {
		return grant, err
	}
	if p.ctx.Err() == nil {
		p.site.Logger.Error("a session could not be checked", "error", err)
	}
	return grant, errSessionUnknown
}

// Owner names who has signed in, in a way that outlasts the session.
func (p *page) Owner() string {
	if p.Staff() {
		return "the token " + p.Who.Name
	}
	return "the account " + p.Who.Tenant
}

// refuseForeignForm answers a form that was not shown in this session. It never carries the form out.
func refuseForeignForm(p *page) error {
	switch owner := p.form(ownerField); {
	case owner == "" || p.formPage() == "":
		return errForged
	case owner == p.Owner():
		delete(p.r.PostForm, tokenField)
		return p.showFormAgain(errNewSession)
	default:
		return holdForm(p, "This form was opened with "+owner+", but the browser has since signed in with "+p.Owner()+", so nothing was done. Sign in as before to get back to your form.")
	}
}

// holdForm asks the visitor to sign in, on a page that carries the posted form along.
func holdForm(p *page, why string) error { return refuseSignIn(p, p.Action(), why) }

func signInURL(p *page, ended bool) string {
	var next, why string
	if p.r.Method == http.MethodGet && p.r.URL.Path != root {
		next = p.r.URL.RequestURI()
	}
	if ended {
		why = "ended"
	}
	return p.To("sign-in", "next", next, "why", why)
}

type signInData struct {
	*page
	Next, Problem string
}

// Held reports whether a form is waiting for the visitor to sign in. Next is then its action.
func (d signInData) Held() bool { return d.formPage() != "" && portalPage.MatchString(d.Next) }

func signInPage(p *page) error {
	return render(p, "signin", "Sign in", signInData{p, p.Param("next"), ""})
}

func refuseSignIn(p *page, next, problem string) error {
	p.Title = "Sign in"
	return renderStatus(p, http.StatusForbidden, "signin", signInData{p, next, problem})
}

// portalPage matches the URLs to which a sign-in may redirect, so that it cannot be made to lead to another site.
var portalPage = regexp.MustCompile(`^` + root + `[a-z][a-z-]*(\?[!-~]*)?$`)

func signIn(p *page) error {
	grant, err := p.site.Auth.Authenticate(p.ctx, p.field(tokenField))
	if valid, err := admit(p, grant, err); err != nil {
		return err
	} else if !valid {
		return refuseSignIn(p, p.form(nextField), "That token cannot sign in here. Check that all of it was copied, or ask for a new one.")
	}
	if next := p.form(nextField); portalPage.MatchString(next) {
		return startSession(p, grant, next)
	}
	return startSession(p, grant, root)
}

// followLink signs in with a signed link. It redirects at once, which takes the ticket out of the address bar.
func followLink(p *page) error {
	grant, err := p.site.SignIn.CheckLink(p.ctx, p.Param("ticket"), p.now)
	if valid, err := admit(p, grant, err); err != nil {
		return err
	} else if !valid {
		return refuseSignIn(p, "", "That link has expired, or is not whole. Go back to where you found it for a new one.")
	}
	return startSession(p, grant, root)
}

func startSession(p *page, grant tokens.Grant, next string) error {
	if err := p.site.SignIn.EndSession(p.ctx, sessionSecret(p)); err != nil {
		return err
	}
	secret, err := p.site.SignIn.StartSession(p.ctx, signin.Identity{Token: grant.Name, Tenant: grant.Tenant, ChangesKeys: grant.ChangesKeys}, p.now)
	if err != nil {
		return err
	}
	setCookie(p, secret, int(signin.SessionLife.Seconds()))
	if next != root && p.formPage() != "" {
		http.Redirect(p.w, p.r, next, http.StatusTemporaryRedirect) // the browser posts the held form again, and is shown it
		return nil
	}
	return p.redirect(next)
}

func signOut(p *page) error {
	if err := p.site.SignIn.EndSession(p.ctx, sessionSecret(p)); err != nil {
		return err
	}
	setCookie(p, "", -1)
	return p.redirect(root + "sign-in?why=out")
}
