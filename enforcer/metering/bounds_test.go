package metering

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	chatPath, responsesPath, messagesPath = "/v1/chat/completions", "/v1/responses", "/v1/messages"
	routeInput, routeOutput               = 50_000, 700
)

var anyPath = &rules.Endpoint{API: "/", Usage: rules.OpenAI, MaxInputTokens: routeInput, MaxOutputTokens: routeOutput}

func roomy() error { return nil }

// bound returns a request's bounds, and its body as the upstream would get it.
func bound(path, body string, money bool) (Bounds, string, error) {
	req, route := post(path, strings.NewReader(body)), *anyPath
	if strings.HasPrefix(path, messagesPath) {
		route.Usage = rules.Anthropic
	}
	bounds, err := Bound(&route, req, money, roomy)
	return bounds, string(must(io.ReadAll(req.Body))), err
}

func TestOutputIsBoundedByTheRequestsOwnMaximum(t *testing.T) {
	for _, c := range []struct {
		path, body string
		want       uint64
	}{
		{chatPath, `{"max_tokens":100}`, 100},
		{chatPath, `{"max_completion_tokens":100.0,"max_tokens":null,"n":3}`, 300},
		{chatPath, `{"max_completion_tokens":1,"max_tokens":900}`, 900},
		{chatPath, `{"max\u005ftokens":1e3,"n":null}`, 1000},
		{chatPath, `{"max_tokens":1,"n_predict":80}`, 80},
		{chatPath, `{"max_tokens":10,"n":2,"prediction":{"content":"abcdef"}}`, 2 * (10 + 20)},
		{chatPath, `{"max_tokens":1000000000,"n":1000000000}`, schemas.MaxQuantity},
		{"/V1//Chat/Completions/", "\ufeff" + `{"max_tokens":5}`, 5},
		{"/ask", `{"messages":[],"max_tokens":5}`, 5},
		{"/v1/completions", `{"prompt":["a","b",[1,2]],"max_tokens":10,"n":2,"best_of":4}`, 120},
		{"/v1/completions", `{"prompt":[1,2,3],"max_tokens":10}`, 10},
		{responsesPath, `{"max_output_tokens":64,"tools":[{"type":"web_search"}]}`, 64},
		{messagesPath, `{"max_tokens":64,"tools":[{"name":"f"}],"context_management":{"edits":[{"type":"clear_thinking_20251015"}]}}`, 64},
		{messagesPath, `{"max_tokens":64,"tools":[{"type":"web_search_20250305"}]}`, 640},
		{messagesPath, `{"max_tokens":1,"fallbacks":[{"model":"m","max_tokens":90}]}`, 900},
		{messagesPath, `{"max_tokens":0}`, routeOutput},
		{"/v1/embeddings", `{"input":"a"}`, 1},
		{"/openai/deployments/embeddings/embeddings", `{"input":"a"}`, 1},
		{"/v1/messages/count_tokens", `{"messages":[]}`, 1},
	} {
		for _, money := range []bool{false, true} {
			if got, sent, err := bound(c.path, c.body, money); err != nil || got.Output != c.want || sent != c.body {
				t.Errorf("%s %s: the bound is %d, want %d; %s was sent (%v)", c.path, c.body, got.Output, c.want, sent, err)
			}
		}
	}
}

func TestARequestWithNoMaximumGetsTheRoutesOnlyIfItNeedsOne(t *testing.T) {
	for _, c := range []struct {
		path, body, want string
		choices          uint64
	}{
		{chatPath, ` { } `, ` {"max_completion_tokens":700 } `, 1},
		{chatPath, `{"n":2,"max_tokens":null}`, `{"max_completion_tokens":700,"n":2,"max_tokens":null}`, 2},
		{chatPath, "\ufeff\n" + `{"a":"é", "max_completion_tokens" : null }`, "\ufeff\n" + `{"a":"é", "max_completion_tokens" : 700 }`, 1},
		{chatPath, `{"max_output_tokens":1}`, `{"max_completion_tokens":700,"max_output_tokens":1}`, 1},
		{chatPath, `{"messages":[{"max_tokens":1}]}`, `{"max_completion_tokens":700,"messages":[{"max_tokens":1}]}`, 1},
		{responsesPath, `{"messages":[],"max_tokens":1}`, `{"max_output_tokens":700,"messages":[],"max_tokens":1}`, 1},
		{messagesPath, `{"max_completion_tokens":1}`, `{"max_tokens":700,"max_completion_tokens":1}`, 1},
	} {
		if got, sent, err := bound(c.path, c.body, true); err != nil || got.Output != c.choices*routeOutput || sent != c.want {
			t.Errorf("%s became %s, with %+v (%v)", c.body, sent, got, err)
		}
		if got, sent, err := bound(c.path, c.body, false); err != nil || got.Output != 0 || sent != c.body {
			t.Errorf("with no money at stake, %s became %s, with %+v (%v)", c.body, sent, got, err)
		}
	}
}

func TestInputIsBoundedBySizeUnlessTheRequestRefersToMore(t *testing.T) {
	parts := func(list string) string { return `{"messages":[{"role":"user","content":[` + list + `]}]}` }
	for body, extra := range map[string]int{
		parts(`{"type":"text","text":"see https://example.com","cache_control":{"type":"ephemeral"}}`):       0,
		parts(`{"type":"tool_use","id":"t","input":{"type":"image","image_url":"x"}}`):                       0,
		`{"messages":[{"role":"assistant","audio":null,"tool_calls":[{"id":"c"}]}],"conversation":null}`:     0,
		`{"input":[{"type":"message","id":"m","content":[{"type":"output_text"}]}],"prompt":"some text"}`:    0,
		`{"tools":[{"type":"function","parameters":{"type":"object"}},{"name":"f"},{"type":"custom"}]}`:      toolPromptTokens,
		`{"response_format":{"type":"json_schema"},"mcp_servers":[],"input":[[1,2],[3]],"instructions":"a"}`: toolPromptTokens,
	} {
		if got, _, err := bound(chatPath, body, false); err != nil || got.Input != uint64(len(body)+framingTokens+extra) {
			t.Errorf("%s, of %d bytes, has the bound %d (%v)", body, len(body), got.Input, err)
		}
	}
	for _, body := range []string{
		`{"previous_response_id":"r"}`, `{"Previous_Reſponse_ID":"r"}`, `{"conversation":{"id":"c"}}`, `{"prompt":{"id":"p"}}`, `{"thread":{"type":"continue"}}`,
		`{"web_search_options":{}}`, `{"mcp_servers":[{}]}`, `{"container":"c"}`, `{"context_management":{"edits":[{"type":"compact_20260112"}]}}`,
		`{"tools":[{"type":"function","type":"mcp"}]}`, `{"tools":[{"type":"file_search"}],"tools":[]}`,
		`{"input":[{"id":"msg_1"}]}`, `{"input":[{"type":"reasoning","id":"rs_1"}]}`, `{"messages":[{"role":"assistant","audio":{"id":"a"}}]}`,
		`{"input":[{"type":"function_call_output","output":[{"type":"input_file","file_id":"f"}]}]}`,
		parts(`{"type":"image_url","image_url":{"url":"data:image/png;base64,` + strings.Repeat("A", 2*routeInput) + `"}}`),
		parts(`{"image_url":"https://example.com/a.png"}`), parts(`{"type":"im\u0061ge","type":"text"}`), parts(`{"type":"new_kind"}`),
		parts(`{"type":"tool_result","content":[{"type":"document","source":{"type":"base64"}}]}`),
		parts(strings.Repeat("[", 100) + strings.Repeat("]", 100)),
	} {
		if got, _, err := bound(chatPath, body, false); err != nil || got.Input != routeInput {
			t.Errorf("%.200s has the bound %d (%v)", body, got.Input, err)
		}
	}
	long := `{"previous_response_id":"r","input":"` + strings.Repeat("a", 2*routeInput) + `"}`
	if got, _, _ := bound(responsesPath, long, false); got.Input < 2*routeInput {
		t.Errorf("a reference lowered the bound of a long text to %d", got.Input)
	}
}

func TestARequestWhoseBoundCannotBeKnownIsRefused(t *testing.T) {
	check := func(path, body, want string) {
		t.Helper()
		_, _, err := bound(path, body, true)
		if refusal, ok := errors.AsType[*RequestError](err); !ok || refusal.Status != http.StatusBadRequest || !strings.Contains(refusal.Detail, want) {
			t.Errorf("%s %.80s: got %v, want %q", path, body, err, want)
		}
	}
	for _, value := range []string{"0", "-1", "0.5", "10.5", `"10"`, "true", "[10]", "1e10", "1e999", "18446744073709551617"} {
		check(chatPath, `{"max_tokens":`+value+"}", "max_tokens must be a whole number")
		check(chatPath, `{"max_tokens":10,"n":`+value+"}", "n must be a whole number")
	}
	for _, body := range []string{`{"max_tokens":1,"max_tokens":9}`, `{"max_tokens":1,"max\u005ftokens":null}`, `{"MAX_TOKENS":1}`, `{"max_tokens":1,"max_toKenſ":9}`} {
		check(chatPath, body, "Give max_tokens once")
	}
	for _, body := range []string{" ", "[]", `{"max_tokens":1}{"max_tokens":9}`, `{"max_tokens":1,"x":NaN}`, `{"max_tokens":1`, `{"a":` + strings.Repeat("[", 1<<20)} {
		check(chatPath, body, "not one JSON object")
	}
	for _, path := range []string{
		"/v1/responses;/embeddings", "/v1/embeddings/../responses", "/v1/embeddings/%2e%2e/responses", "/v1/responses%3F/embeddings",
		"/v1/responses/embeddings", "/v1/chat/completions/x/embeddings", "/v1/embeddings/chat/completions",
	} {
		check(path, `{"input":"a"}`, "more than one API")
	}
	for _, path := range []string{"/v1/images/generations", "/v1/responses/compact", "/v1/messages/batches"} {
		check(path, `{"input":"a"}`, "not served under a balance")
	}
	check("/anthropic/v1/messages", `{"max_tokens":1}`, "not served under a balance") // on a route that reads OpenAI's usage
	check(messagesPath, `{"max_tokens":1,"tools":[{"type":"advisor_20260301"}]}`, "advisor")
	check("/v1/responses.json", `{"messages":[],"max_tokens":1}`, "not served under a balance")
}

func TestAnotherAPIOnARouteOfItsOwnReservesTheRoutesMaxima(t *testing.T) {
	images := *anyPath
	images.API = "POST /v1/images/edits"
	for body, choices := range map[string]uint64{`{"prompt":"a cat","n":3}`: 3, "--boundary": 1} {
		req := post("/v1/images/edits", strings.NewReader(body))
		if got := must(Bound(&images, req, true, roomy)); got != (Bounds{routeInput, choices * routeOutput}) || string(must(io.ReadAll(req.Body))) != body {
			t.Errorf("%s has the bounds %+v, or has changed", body, got)
		}
	}
}

func TestABodyIsBoundedAsTheUpstreamWillGetIt(t *testing.T) {
	body := `{"messages":["` + strings.Repeat("a", 2*readAheadBytes) + `"],"max_tokens":9}`
	chunked, zipped := post(chatPath, io.MultiReader(strings.NewReader(body))), post(chatPath, bytes.NewReader(compress("gzip", []byte(body))), "Content-Encoding: gzip")
	for _, req := range []*http.Request{chunked, zipped} {
		asked := false
		got := must(Bound(anyPath, req, true, func() error { asked = true; return nil }))
		if got != (Bounds{uint64(len(body)) + framingTokens, 9}) || !asked ||
			req.ContentLength != int64(len(body)) || req.Header.Get("Content-Encoding") != "" || string(must(io.ReadAll(req.Body))) != body {
			t.Errorf("the bounds are %+v, and the header %v", got, req.Header)
		}
	}
	declared := post(chatPath, strings.NewReader("{"))
	declared.ContentLength = maxDecodedBytes + 1
	for _, req := range []*http.Request{declared, post(chatPath, repeated(' ', 65))} {
		if _, err := Bound(anyPath, req, true, roomy); !errors.Is(err, errTooLong) {
			t.Errorf("65 MiB got %v", err)
		}
	}
}

// The upstreams here are a decoder that ignores case, as Go's does, and one that does not.
func FuzzNoUpstreamIsAskedForMoreThanTheBound(f *testing.F) {
	random := rand.New(rand.NewPCG(5, 6))
	pick := func(from ...string) string { return from[random.IntN(len(from))] }
	for range 500 {
		members := []string{`"messages":` + randomJSON(random, 3)}
		for range random.IntN(4) {
			members = append(members, pick(`"max_tokens"`, `"max_completion_tokens"`, `"max_output_tokens"`, `"max\u005ftokens"`, `"Max_Tokens"`, `"n"`)+
				pick(":", " : ")+pick("1", "7", "9000", "null", "null", "0"))
		}
		f.Add("{" + strings.Join(members, ",") + "}")
	}
	f.Fuzz(func(t *testing.T, body string) {
		got, sent, err := bound(chatPath, body, true)
		if err != nil {
			return
		}
		var exact map[string]json.RawMessage
		var lenient struct {
			N          float64
			Old        float64 `json:"max_tokens"`
			Completion float64 `json:"max_completion_tokens"`
		}
		object := trimBeforeBody([]byte(sent))
		if err := cmp.Or(json.Unmarshal(object, &exact), json.Unmarshal(object, &lenient)); err != nil {
			t.Fatalf("%s became %s: %v", body, sent, err)
		}
		asked := max(lenient.Old, lenient.Completion) * max(lenient.N, 1)
		if asked == 0 || min(asked, schemas.MaxQuantity) > float64(got.Output) || exact["max_tokens"] == nil && exact["max_completion_tokens"] == nil {
			t.Fatalf("%s became %s, with the bound %d", body, sent, got.Output)
		}
	})
}
