package portal

import (
	"net/http"

	"github.com/tollbook/tollbook/cmd/tollbook/internal/api"
	"github.com/tollbook/tollbook/enforcer/control/tokens"
	"github.com/tollbook/tollbook/internal/client"
)

type signUpData struct {
	*page
	PlanNames []string
	// Made is the tenant that the form has just made.
	Made *api.SignedUp
}

func signUpPage(p *page) error {
	// The empty form calls no route that would refuse finance.
	if p.Who.Role != tokens.RoleAdmin {
		return pageError{http.StatusForbidden, "This needs a token with the role admin."}
	}
	plans, err := getPlanNames(p)
	if err != nil {
		return err
	}
	return render(p, "signup", "Sign up a tenant", signUpData{page: p, PlanNames: plans})
}

// signUp answers with the page itself, since a redirect could carry the key only in its address.
func signUp(p *page) error {
	request := api.SignUpRequest{
		ID: p.formID(), Tenant: p.field("id"), Plan: p.form("plan"), Name: p.field("name"), ExternalID: p.field("external_id"), Timezone: p.field("timezone"),
	}
	// The API derives the key from the bearer's secret, so that the control store alone cannot give it away. The session's serves.
	made, err := post[api.SignedUp](p, client.Request{Path: "/signups", Body: client.JSON(request), Header: map[string]string{"Authorization": "Bearer " + sessionSecret(p)}})
	if err != nil {
		return withoutConfigPaths(err, request.Tenant)
	}
	return render(p, "signup", "Sign up a tenant", signUpData{page: p, Made: &made})
}
