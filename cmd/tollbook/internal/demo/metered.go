package demo

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"time"
)

const chatPath = "/v1/chat/completions"

func model(random *rand.Rand) string {
	return []string{"large-2", "small-1", "small-1"}[random.IntN(3)]
}

// maxTokens is what the demo's callers ask for, and the most that its model gives.
const maxTokens = 420

func chatRequest(random *rand.Rand) string {
	return fmt.Sprintf(`{"model":%q,"stream":true,"max_tokens":%d,"messages":[{"role":"user","content":%q}]}`,
		model(random), maxTokens, strings.Repeat("Tea? ", 150+random.IntN(1500)))
}

// completeChat streams an answer as OpenAI's API does when it is asked for usage, which the gateway always asks.
func completeChat(w http.ResponseWriter, r *http.Request) {
	request := struct {
		Model     string
		MaxTokens int `json:"max_tokens"`
	}{MaxTokens: maxTokens}
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	name, _ := json.Marshal(request.Model) // a string always encodes
	w.Header().Set("Content-Type", "text/event-stream")
	_, _ = fmt.Fprintf(w, `data: {"model":%[1]s,"choices":[{"delta":{"content":"Your tea is on its way."}}]}

data: {"model":%[1]s,"choices":[],"usage":{"prompt_tokens":%d,"completion_tokens":%d}}

data: [DONE]

`, name, max(r.ContentLength/4, 1), min(20+rand.IntN(maxTokens-20), max(request.MaxTokens, 1)))
}

// Events is a batch of CloudEvents over the same weeks as [Log]: each paying tenant's
// logins, a daily reading of its storage, and a nightly job on a model.
func Events(now time.Time) []byte {
	random, batch := rand.New(rand.NewPCG(3, 4)), []byte("[")
	add := func(t Tenant, at time.Time, kind, data string) {
		batch = fmt.Appendf(batch, `{"specversion":"1.0","source":"demo","id":"%d","type":%q,"subject":%q,"time":%q,"data":{%s}},`,
			len(batch), kind, t.ID, at.Format(time.RFC3339), data)
	}
	for _, t := range Tenants[:len(Tenants)-1] {
		for day, at := 0, LastMonth(now).AddDate(0, 0, 1); at.Before(now); day, at = day+1, at.AddDate(0, 0, 1) {
			for range 3 {
				add(t, at, "login", fmt.Sprintf(`"user":"user-%d"`, 1+random.IntN(int(2*t.calm))))
			}
			add(t, at, "storage", fmt.Sprintf(`"gigabytes":%.1f`, 10*t.calm+float64(day)/2+random.Float64()))
			add(t, at, "summary", fmt.Sprintf(`"model":%q,"in":%d,"out":%d`, model(random), 50_000+random.IntN(90_000), 4000+random.IntN(9000)))
		}
	}
	batch[len(batch)-1] = ']'
	return batch
}
