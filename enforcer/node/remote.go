package node

import (
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/client"
	"github.com/tollbook/tollbook/schemas"
)

// snapshotTimeout allows for a whole configuration on a slow link.
const snapshotTimeout = time.Minute

type remote struct{ api *client.Client }

// Dial returns the control plane at the URL of its admin API, as the holder of
// a node token sees it. It connects at first use.
func Dial(url, token string) (Control, error) {
	api, err := client.New(url, token)
	if err != nil {
		return nil, err
	}
	return remote{api}, nil
}

func (r remote) Changes(ctx context.Context, since uint64) (uint64, []rules.Object, error) {
	ctx, cancel := context.WithTimeout(ctx, snapshotTimeout)
	defer cancel()
	changes, err := client.Get[struct {
		Number  uint64         `json:"number"`
		Objects []rules.Object `json:"objects"`
	}](ctx, r.api, "/v1/snapshot", map[string]string{"since": strconv.FormatUint(since, 10)})
	return changes.Number, changes.Objects, err
}

func (r remote) Register(ctx context.Context, s schemas.Stream) error {
	_, err := client.Call[schemas.Stream](ctx, r.api, client.Request{Method: http.MethodPut, Path: "/v1/streams/" + s.ID, Body: client.JSON(s)})
	return err
}

func (r remote) Verified(ctx context.Context, stream string) (schemas.Verified, error) {
	return client.Get[schemas.Verified](ctx, r.api, "/v1/streams/"+stream+"/verified", nil)
}
