package api

import (
	"context"
	"encoding/json"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// Switch is whether limits refuse requests.
type Switch struct {
	Enforce bool `json:"enforce" doc:"While false, everything is recorded and only bad credentials are refused."`
}

// Enforcement is the switch, and how far it has got.
type Enforcement struct {
	Switch
	Snapshot    string      `json:"snapshot"`
	Propagation Propagation `json:"propagation" enum:"PENDING,COMPLETE"`
}

type switchRequest struct {
	Because
	Body Switch
}

func (r *router) mountEnforcement() {
	handle(r, operation("GET /v1/enforcement", "Ask whether enforcement is on", Owner), func(ctx context.Context, _ *struct{}) (Enforcement, error) {
		return r.enforcement(ctx)
	})
	// The switch takes no precondition: it is thrown in a hurry, and twice does no harm.
	handle(r, operation("PUT /v1/enforcement", "Turn enforcement off or on"), func(ctx context.Context, in *switchRequest) (Enforcement, error) {
		if _, err := r.Rules.SetEnforcement(ctx, in.Body.Enforce, r.change(ctx, in.Because)); err != nil {
			return Enforcement{}, err
		}
		return r.enforcement(ctx)
	})
}

func (r *router) enforcement(ctx context.Context) (Enforcement, error) {
	stored, err := r.Rules.Get(ctx, rules.KindSettings, rules.SettingsID)
	if err != nil {
		return Enforcement{}, err
	}
	var settings rules.Settings
	if err := json.Unmarshal(stored.Body, &settings); err != nil {
		return Enforcement{}, err
	}
	p, err := r.propagation(ctx, stored)
	return Enforcement{Switch{!settings.EnforceOff}, snapshotName(stored.Snapshot), p}, err
}
