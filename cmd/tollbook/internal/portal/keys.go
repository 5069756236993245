package portal

// The page on which an admin, or a tenant whose plan allows it, makes, rotates and revokes keys.

import (
	"cmp"
	"net/url"
	"slices"
	"strings"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
)

type keysData struct {
	*page
	api.KeyList
	// Made is the key that a form has just made.
	Made *api.RotatedKey
}

// Working returns the keys that have not expired.
func (d keysData) Working() []api.KeyView {
	return slices.DeleteFunc(slices.Clone(d.Keys), func(k api.KeyView) bool { return k.Expired || k.CIDR.IsValid() })
}

// Sharable returns one working key for each set of limits that the tenant has.
func (d keysData) Sharable() (keys []api.KeyView) {
	seen := map[[2]string]bool{}
	for _, k := range d.Working() {
		if limits := [2]string{k.Application, cmp.Or(k.Shares, k.Name)}; !seen[limits] {
			seen[limits], keys = true, append(keys, k)
		}
	}
	return keys
}

// Choice is a key's value in a form: its id without the tenant.
func (keysData) Choice(k api.KeyView) string { return rules.ChildID(k.Application, k.Name) }

// chosenKey reads what [keysData.Choice] wrote.
func chosenKey(choice string) (application, name string) {
	application, name, _ = strings.Cut(choice, "/")
	application, _ = url.PathUnescape(application) // what does not decode is empty, and names no key
	name, _ = url.PathUnescape(name)
	return application, name
}

func keysPage(p *page) error { return showKeys(p, nil) }

// showKeys also answers the forms that make a key, since a redirect could carry that only in its address.
func showKeys(p *page, made *api.RotatedKey) error {
	list, err := get[api.KeyList](p, p.tenantPath("keys"), nil)
	if err != nil && made == nil { // a new key is shown whatever else fails, since it cannot be read again
		return err
	}
	return render(p, "keys", "Keys", keysData{p, list, made})
}

func createKey(p *page) error {
	application, request := p.field("application"), api.KeyRequest{Name: p.field("name")}
	if choice := p.form("shares"); choice != "" {
		application, request.Shares = chosenKey(choice)
	}
	if text := p.field("expires"); text != "" {
		if err := request.Expires.UnmarshalText([]byte(text)); err != nil {
			return badField("expires", err.Error())
		}
	}
	path := p.tenantPath(client.Path("applications/%s/keys", cmp.Or(application, rules.DefaultName)))
	made, err := post[api.RotatedKey](p, client.Request{Path: path, Body: client.JSON(request)})
	if err != nil {
		return err
	}
	return showKeys(p, &made)
}

func rotateKey(p *page) error {
	request := api.RotateRequest{KeyRequest: api.KeyRequest{Name: p.field("name")}, Overlap: new(rules.Duration)}
	if err := request.Overlap.UnmarshalText([]byte(p.field("overlap"))); err != nil {
		return badField("overlap", err.Error())
	}
	application, name := chosenKey(p.form("credential"))
	path := p.tenantPath(client.Path("applications/%s/credentials/%s/rotate", application, name))
	made, err := post[api.RotatedKey](p, client.Request{Path: path, Body: client.JSON(request)})
	if err != nil {
		return err
	}
	return showKeys(p, &made)
}

func revokeKey(p *page) error {
	list, err := get[api.KeyList](p, p.tenantPath("keys"), nil)
	if err != nil {
		return err
	}
	application, name := chosenKey(p.Param("credential"))
	question := preview{
		Title: "Revoke the key " + name + "?", Button: "Revoke the key", Danger: true,
		Facts:    facts{{"Key", name}, {"Application", application}},
		Warnings: []string{"Requests with it are refused within seconds, and it can never be used again."},
	}
	var sharers []string
	others := 0
	for _, k := range (keysData{KeyList: list}).Working() {
		switch {
		case k.Application == application && k.Name == name:
		case k.Application == application && k.Shares == name && p.Staff():
			sharers = append(sharers, k.Name)
		default:
			others++
		}
	}
	if len(sharers) > 0 {
		question.Facts = append(question.Facts, facts{{"Revoked with it", strings.Join(sharers, ", ")}}...)
	}
	if others == 0 {
		question.Warnings = append(question.Warnings, "The account will have no working key.")
	}
	if err := p.confirmed(question); err != nil {
		return err
	}
	if _, err := post[api.Revocation](p, client.Request{Path: p.tenantPath(client.Path("applications/%s/credentials/%s/revoke", application, name))}); err != nil {
		return err
	}
	return p.redirect(p.To("keys", "done", "revoke"))
}
