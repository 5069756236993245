package demo

import (
	"context"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/tollbook/tollbook/internal/loop"
)

// Prepaid is the tenant that pays first. It calls only the model, and has no past.
var Prepaid = Tenant{ID: "tailspin", Name: "Tailspin"}

// A top-up lasts for about a third of the time until the next, so most of each minute has refusals to show.
const (
	TopUp      = "1.00"
	topUpEvery = time.Minute
	callEvery  = time.Second
)

// Prepay calls the model as [Prepaid] until ctx ends. It calls topUp first, and again each minute.
func Prepay(ctx context.Context, gatewayURL string, topUp func(number int)) {
	client := &http.Client{Timeout: 5 * time.Second}
	defer client.CloseIdleConnections()
	random, began, topUps := rand.New(rand.NewPCG(5, 6)), time.Now(), 0
	for {
		if time.Since(began) >= time.Duration(topUps)*topUpEvery {
			topUps++
			topUp(topUps)
		}
		if !loop.Pause(ctx, callEvery, nil) {
			return
		}
		call(client, http.MethodPost, gatewayURL+chatPath, Prepaid.Key(), chatRequest(random))
	}
}
