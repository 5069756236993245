package portal_test

import (
	"fmt"
	"net/http"
	"regexp"
	"strings"
	"time"

	"github.com/chromedp/chromedp"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
)

var _ = job("a form is done once, and keeps what was typed", func(s *site, b tab) {
	s.call(b.T, "PUT /v1/tenants/typist", `{"plan":"free"}`, "If-None-Match: *")
	b.open(must(s.PortalLink(b.Context(), "", time.Minute)))
	b.open(s.Address.Admin + "/portal/keys?tenant=typist")
	b.submitTwice("Make the key", "name", "first")
	key := regexp.MustCompile(`tbk_[A-Z2-7]{26}`).FindString(b.text())
	made := decoded[api.Page[api.CredentialView]](s.call(b.T, "GET /v1/tenants/typist/applications/default/credentials", "")).Items
	if len(made) != 1 || !strings.Contains(fmt.Sprint(made[0].KeySHA256), digest(key)) {
		b.Fatalf("a double click showed the key %q, and made %+v", key, made)
	}

	b.submit("Make the key", "name", "first", "expires", "2099-01-02")
	b.check("form-refused")
	if focus := run(b, chromedp.Evaluate[string](`document.querySelector("[autofocus]").closest("form").innerText`)); b.value("expires") != "2099-01-02" || !strings.Contains(focus, "first") {
		b.Errorf("the refused form has the date %q, and the focus is in %q", b.value("expires"), focus)
	}

	// The session ends under the open form, as when another tab signs in.
	fetch(http.DefaultClient, http.MethodPost, s.Address.Admin+"/portal/sign-in", "token="+s.Token, b.cookies(), "Content-Type: application/x-www-form-urlencoded")
	b.submit("Make the key", "name", "second")
	b.check("form-held", "Your session has ended, so nothing was done", "Name second")
	b.submit("Sign in", "token", s.token(b.T, `{"name":"another-admin","role":"admin"}`))
	b.want("opened with the token admin", "signed in with the token another-admin", "Name second")
	b.submit("Sign in", "token", s.Token)
	b.want("nothing was done yet")
	b.wantNo("tbk_")
	b.press("Make the key")
	b.want("tbk_", "second")
})
