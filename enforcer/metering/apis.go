package metering

import (
	"net/http"
	"net/url"
	"strings"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// modelAPI is one of the makers' APIs, by how its requests limit their output.
type modelAPI struct {
	format rules.UsageFormat // of its responses' usage, if they have any
	// maxima are the keys that its servers obey. The gateway writes the first. With none, the API generates nothing.
	maxima []string
	// batchesPrompts says that `prompt` is text, or a list of texts that are answered one by one.
	batchesPrompts bool
}

var (
	chatAPI        = &modelAPI{format: rules.OpenAI, maxima: []string{"max_completion_tokens", "max_tokens"}} // reasoning models refuse the second
	completionsAPI = &modelAPI{format: rules.OpenAI, maxima: []string{"max_tokens"}, batchesPrompts: true}
	responsesAPI   = &modelAPI{format: rules.OpenAI, maxima: []string{"max_output_tokens"}}
	messagesAPI    = &modelAPI{format: rules.Anthropic, maxima: []string{"max_tokens"}}
	embeddingsAPI  = &modelAPI{format: rules.OpenAI}
	countingAPI    = &modelAPI{} // it counts a request's tokens, and uses none
)

// apiPaths are the ends of the APIs' paths. A longer one comes before any that it holds.
var apiPaths = []struct {
	end string
	api *modelAPI
}{
	{"/chat/completions", chatAPI}, {"/completions", completionsAPI}, {"/embeddings", embeddingsAPI},
	{"/responses/input_tokens", countingAPI}, {"/responses", responsesAPI},
	{"/messages/count_tokens", countingAPI}, {"/messages", messagesAPI},
}

var errAmbiguousPath = &RequestError{http.StatusBadRequest,
	"The request's path could be read as more than one API, so what it may use cannot be known. Spell the path plainly, as in /v1/chat/completions."}

// apiAt returns the API that a path ends in, or nil. Each API ignores the others' maxima, so it refuses
// a path that the upstream could take for another's. related says that the path is below an API's, or spelled like it.
func apiAt(u *url.URL) (api *modelAPI, related bool, err error) {
	path := strings.TrimRight(strings.ToLower(u.Path), "/")
	if strings.ContainsAny(path, `;\?#%`) || strings.Contains(path, "/.") {
		return nil, false, errAmbiguousPath
	}
	for _, known := range apiPaths {
		if start, found := strings.CutSuffix(path, known.end); found && api == nil {
			api, path = known.api, start
		} else if api != known.api && strings.Contains(path+"/", known.end+"/") || strings.Contains(path, known.end+".") {
			related = true
		}
	}
	if api != nil && related {
		return nil, false, errAmbiguousPath
	}
	return api, related, nil
}

// takesManyPaths reports whether the client, and not the route, picks the end of the path.
func takesManyPaths(route *rules.Endpoint) bool {
	return strings.HasSuffix(route.API, "/") || strings.HasSuffix(route.API, "}") && !strings.HasSuffix(route.API, "{$}")
}
