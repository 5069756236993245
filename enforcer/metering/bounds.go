package metering

// This file finds the most that a request to a model can use, so that limits can reserve it.

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strconv"

	"github.com/tidwall/gjson"

	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/schemas"
)

const (
	// maxCount bounds a maximum or a number of choices. No model comes near it.
	maxCount = 1_000_000_000
	// anthropicPasses is how often Anthropic may run the model for one request. Its max_tokens holds for each run.
	anthropicPasses = 10
)

var (
	// maximumKeys limit a choice's tokens in some API. The last two are those of servers that copy OpenAI's, where they can override it.
	maximumKeys = []string{"max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict"}
	choiceKeys  = []string{"n", "best_of"}

	errNotJSON = &RequestError{http.StatusBadRequest, "The request's body is not one JSON object, so what it may use cannot be known."}
	errTooLong = &RequestError{http.StatusRequestEntityTooLarge, "The request's body is over 64 MiB. Send less."}

	errOtherAPI = &RequestError{http.StatusBadRequest,
		"What a request to this path may cost cannot be known, so it is not served under a balance or a spend limit."}
	errAdvisor = &RequestError{http.StatusBadRequest,
		"An advisor's tokens cannot be priced, so that tool is not served under a balance or a spend limit. Leave it out."}
)

// Bounds are the most tokens that a request can use. Either is 0 if the request does not say.
type Bounds struct{ Input, Output uint64 }

// Least are the bounds of a request that uses no tokens.
var Least = Bounds{1, 1}

// Bound reads the whole body of a request on a route with a usage format, and puts it back uncompressed. If money is
// at stake, a request that names no maximum is given the route's, and one that could not be charged in full is refused.
// Before more than 1 MiB is held, Bound calls makeRoom.
// An error is a [*RequestError], or comes from makeRoom or from reading the body.
func Bound(route *rules.Endpoint, req *http.Request, money bool, makeRoom func() error) (Bounds, error) {
	if req.ContentLength == 0 || req.Body == nil {
		if req.Method == http.MethodPost {
			return Bounds{}, nil
		}
		return Least, nil // it lists, fetches or deletes
	}
	api, related, err := apiAt(req.URL)
	if err != nil {
		return Bounds{}, err
	}
	body, err := readWhole(req, makeRoom)
	if err != nil {
		return Bounds{}, err
	}
	r, err := parseRequest(body)
	if api == nil && !related && r.hasMessages {
		if api = chatAPI; route.Usage == rules.Anthropic {
			api = messagesAPI
		}
	}
	var bounds Bounds
	switch {
	case api == nil:
		bounds, err = r.boundsOfOtherAPI(route, money, err)
	case err != nil:
	case api == countingAPI:
		bounds = Least
	case money && api.format != route.Usage && takesManyPaths(route):
		err = errOtherAPI // its usage would not be read, so it would be free
	case money && r.input.advised:
		err = errAdvisor
	case api == embeddingsAPI:
		bounds = Bounds{r.input.tokens(len(body), route.MaxInputTokens), 1}
	default:
		named := slices.ContainsFunc(api.maxima, func(key string) bool { return r.counts[key].Type == gjson.Number })
		if !named && money {
			body, named = r.withMaximum(body, api.maxima[0], route.MaxOutputTokens), true
		}
		if bounds, err = r.bounds(route, api, len(body)); !named {
			bounds.Output = 0
		}
	}
	replaceBody(req, body)
	return bounds, err
}

// readWhole returns a request's decoded body.
func readWhole(req *http.Request, makeRoom func() error) ([]byte, error) {
	if req.ContentLength > maxDecodedBytes {
		return nil, errTooLong
	}
	source, start, err := readAhead(req)
	if err != nil || len(start) <= readAheadBytes {
		return start, err
	}
	if err := makeRoom(); err != nil {
		return nil, err
	}
	rest, err := io.ReadAll(io.LimitReader(source, int64(maxDecodedBytes+1-len(start))))
	if len(start)+len(rest) > maxDecodedBytes {
		return nil, errTooLong
	}
	return append(start, rest...), err
}

// modelRequest is what a request's body says of its size.
type modelRequest struct {
	start       int                     // where its object begins in the body
	counts      map[string]gjson.Result // the maxima and the numbers of choices, by key
	fallbacks   []gjson.Result          // the maxima of the other models to try
	prompts     uint64                  // how many `prompt` lists
	predicted   uint64                  // bytes of a prediction, whose rejected tokens are billed as output
	hasMessages bool
	input       input
}

// parseRequest fails where two servers could read a count differently.
func parseRequest(body []byte) (*modelRequest, error) {
	object := trimBeforeBody(body)
	r := &modelRequest{start: len(body) - len(object), counts: map[string]gjson.Result{}}
	if !json.Valid(object) || object[0] != '{' { // this also bounds the depth
		return r, errNotJSON
	}
	var err error
	for key, value := range gjson.ParseBytes(object).ForEach {
		name := fold(key.Str)
		switch r.input.note(name, value); {
		case slices.Contains(maximumKeys, name), slices.Contains(choiceKeys, name):
			if _, repeated := r.counts[name]; repeated || key.Str != name {
				err = &RequestError{http.StatusBadRequest, fmt.Sprintf("Give %s once, and in lower case. Otherwise what the request may use cannot be known.", name)}
			}
			r.counts[name] = value
		case name == "messages":
			r.hasMessages = true
		case name == "prediction" && value.Type != gjson.Null:
			r.predicted += uint64(len(value.Raw))
		case name == "prompt" && value.IsArray():
			for _, prompt := range value.ForEach {
				if prompt.Type != gjson.Number { // a list of numbers is one prompt's tokens
					r.prompts++
				}
			}
		case name == "fallbacks":
			for _, fallback := range value.ForEach {
				for key, value := range fallback.ForEach {
					if fold(key.Str) == "max_tokens" {
						r.fallbacks = append(r.fallbacks, value)
					}
				}
			}
		}
	}
	return r, err
}

// withMaximum writes a maximum into the body, in place of a null if it has one there.
func (r *modelRequest) withMaximum(body []byte, key string, tokens uint64) []byte {
	null, number := r.counts[key], strconv.FormatUint(tokens, 10)
	r.counts[key] = gjson.Parse(number)
	if null.Raw != "" {
		at := r.start + null.Index
		return slices.Replace(body, at, at+len(null.Raw), []byte(number)...)
	}
	member := `"` + key + `":` + number
	if trimBeforeBody(body[r.start+1:])[0] != '}' {
		member += ","
	}
	return slices.Insert(body, r.start+1, []byte(member)...)
}

// bounds takes the largest of the maxima, since servers differ on which of several holds.
func (r *modelRequest) bounds(route *rules.Endpoint, api *modelAPI, size int) (Bounds, error) {
	if api == messagesAPI && r.counts["max_tokens"].Raw == "0" {
		// To Anthropic this only fills the cache. To a server that copies its API it may be no maximum.
		r.counts["max_tokens"] = gjson.Parse(strconv.FormatUint(route.MaxOutputTokens, 10))
	}
	each, err := r.largest(maximumKeys)
	for _, value := range r.fallbacks {
		n, bad := count("max_tokens", value)
		each, err = max(each, n), cmp.Or(err, bad)
	}
	choices, bad := r.largest(choiceKeys)
	output := times(each+r.predicted, choices)
	if api.batchesPrompts {
		output = times(output, r.prompts)
	}
	if api == messagesAPI && r.input.repeats {
		output = times(output, anthropicPasses)
	}
	return Bounds{r.input.tokens(size, route.MaxInputTokens), output}, cmp.Or(err, bad)
}

// boundsOfOtherAPI is for a request whose format is not known here, such as one for an image. If the route has only
// that path, its maxima are the operator's word on it. unparsed is the error of [parseRequest].
func (r *modelRequest) boundsOfOtherAPI(route *rules.Endpoint, money bool, unparsed error) (Bounds, error) {
	switch {
	case !money:
		return Bounds{}, nil
	case takesManyPaths(route):
		return Bounds{}, errOtherAPI
	case unparsed != nil && !errors.Is(unparsed, errNotJSON): // an upload is no JSON
		return Bounds{}, unparsed
	}
	each, err := r.largest(maximumKeys)
	choices, bad := r.largest(choiceKeys)
	return Bounds{route.MaxInputTokens, times(max(each, route.MaxOutputTokens), choices)}, cmp.Or(err, bad)
}

// largest returns the largest count under some keys, or 0 if there is none.
func (r *modelRequest) largest(keys []string) (most uint64, err error) {
	for _, key := range keys {
		n, bad := count(key, r.counts[key])
		most, err = max(most, n), cmp.Or(err, bad)
	}
	return most, err
}

// count returns 0 for a value that is null or missing. It refuses 0 and -1, which some servers take for no limit.
func count(key string, value gjson.Result) (uint64, error) {
	if value.Type == gjson.Null {
		return 0, nil
	}
	if n := uint64(min(max(value.Num, 0), maxCount)); n > 0 && float64(n) == value.Num {
		return n, nil
	}
	return 0, &RequestError{http.StatusBadRequest, fmt.Sprintf("%s must be a whole number from 1 to 1000000000, not in quotes. Mend it, or leave it out.", key)}
}

// times multiplies tokens by a count, of which 0 stands for 1. It stops at the largest quantity.
func times(tokens, by uint64) uint64 {
	if by = max(by, 1); tokens > schemas.MaxQuantity/by {
		return schemas.MaxQuantity
	}
	return tokens * by
}
