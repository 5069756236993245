package portal

// The staff's page about one tenant: its suspension, its keys and its deletion.

import (
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

// shownCredentials bounds the page's list of credentials, and the applications that are read for it.
const shownCredentials = 200

type accountData struct {
	*page
	// Listed is nil for a tenant that the configuration does not list.
	Listed      *api.TenantView
	Credentials []credentialRow
	More        bool // some credentials are left out
	// Made is the key that a form has just made.
	Made *api.RotatedKey
}

type credentialRow struct {
	api.CredentialView
	Application, Name string
	Ends              time.Time
	Expired           bool
}

// Admin reports whether the visitor may see the keys, and delete the tenant.
func (d accountData) Admin() bool { return d.Who.Role == tokens.RoleAdmin }

func accountPage(p *page) error { return showAccount(p, nil) }

func showAccount(p *page, made *api.RotatedKey) error {
	data := accountData{page: p, Made: made}
	tenant, err := get[api.TenantView](p, client.Path("/tenants/%s", p.Account.Tenant), nil)
	if statusOf(err) == http.StatusNotFound {
		return render(p, "account", "Account", data)
	}
	if data.Listed = &tenant; err == nil && data.Admin() {
		err = data.readCredentials()
	}
	if err != nil {
		return err
	}
	return render(p, "account", "Account", data)
}

func (d *accountData) readCredentials() error {
	limit := params{"limit": strconv.Itoa(shownCredentials)}
	applications, err := get[api.Page[api.ApplicationView]](d.page, d.tenantPath("applications"), limit)
	if err != nil {
		return err
	}
	d.More = applications.Next != ""
	for _, application := range applications.Items {
		if len(d.Credentials) >= shownCredentials {
			d.More = true
			break
		}
		name := lastName(application.ID)
		credentials, err := get[api.Page[api.CredentialView]](d.page, d.tenantPath(client.Path("applications/%s/credentials", name)), limit)
		if err != nil {
			return err
		}
		d.More = d.More || credentials.Next != ""
		for _, c := range credentials.Items {
			ends := c.Expires.In(d.zone)
			d.Credentials = append(d.Credentials, credentialRow{c, name, lastName(c.ID), ends, !ends.IsZero() && !d.site.Now().Before(ends)})
		}
	}
	return nil
}

// lastName returns an application's or a credential's own name from its id.
func lastName(id string) string {
	name, _ := url.PathUnescape(id[strings.LastIndexByte(id, '/')+1:]) // the store escaped it
	return name
}

func changeSuspension(p *page) error {
	verb := "suspend"
	if p.form("verb") == "resume" {
		verb = "resume"
	}
	if _, err := post[api.Suspension](p, client.Request{Path: p.tenantPath(verb), Query: params{"reason": p.form("reason")}}); err != nil {
		return err
	}
	return p.redirect(p.To("account", "done", verb))
}

// createKey answers with the page itself, since a redirect could carry the key only in its address.
func createKey(p *page) error {
	request := api.KeyRequest{Name: strings.TrimSpace(p.form("name"))}
	if text := strings.TrimSpace(p.form("expires")); text != "" {
		if err := request.Expires.UnmarshalText([]byte(text)); err != nil {
			return pageError{http.StatusBadRequest, err.Error()}
		}
	}
	path := p.tenantPath(client.Path("applications/%s/keys", strings.TrimSpace(p.form("application"))))
	made, err := post[api.RotatedKey](p, client.Request{Path: path, Body: client.JSON(request)})
	if err != nil {
		return err
	}
	return showAccount(p, &made)
}

func rotateKey(p *page) error {
	request := api.RotateRequest{Overlap: new(rules.Duration)}
	if err := request.Overlap.UnmarshalText([]byte(strings.TrimSpace(p.form("overlap")))); err != nil {
		return pageError{http.StatusBadRequest, err.Error()}
	}
	request.Name = strings.TrimSpace(p.form("name"))
	application, name, _ := strings.Cut(p.form("credential"), "/")
	path := p.tenantPath(client.Path("applications/%s/credentials/%s/rotate", lastName(application), lastName(name)))
	made, err := post[api.RotatedKey](p, client.Request{Path: path, Body: client.JSON(request)})
	if err != nil {
		return err
	}
	return showAccount(p, &made)
}

// Choice is the credential's value in a form: its id without the tenant.
func (c credentialRow) Choice() string { return rules.ChildID(c.Application, c.Name) }

func deleteTenant(p *page) error {
	if p.form("sure") == "" {
		return pageError{http.StatusBadRequest, "Tick the box to delete the tenant."}
	}
	version, _ := strconv.ParseUint(p.form("version"), 10, 64) // no tenant is at version 0
	_, err := client.Call[api.Receipt](p.ctx, p.site.client, client.Request{
		Method: http.MethodDelete, Path: client.Path("/tenants/%s", p.Account.Tenant), Query: params{"reason": p.form("reason")},
		Header: map[string]string{"If-Match": api.ETag(version)},
	})
	if err != nil {
		return err
	}
	return p.redirect(root + "tenants?done=delete")
}
