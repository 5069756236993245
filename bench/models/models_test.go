// Package models tests usage: openai and usage: anthropic with the makers' own clients,
// which are too large to be among the main module's dependencies.
package models

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/anthropics/anthropic-sdk-go/v2"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/v2/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/tollbook/tollbook/enforcer"
	"github.com/tollbook/tollbook/enforcer/gateway"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/enforcer/rules/config"
	"github.com/tollbook/tollbook/schemas"
)

const key = "secret"

var configuration = fmt.Sprintf(`
plans: {pro: {tier: paid}}
tenants: {contoso: {plan: pro, applications: {web: {credentials: {web-1: {key_sha256: %x}}}}}}
services:
  llm:
    routes:
      - {api: POST /v1/chat/completions, usage: openai}
      - {api: POST /v1/, usage: openai}
      - {api: POST /v1/messages, usage: anthropic}
`, sha256.Sum256([]byte(key)))

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// records is a gateway.Recorder.
type records chan schemas.Record

func (records) Admit() bool   { return true }
func (records) CountUnknown() {}

func (c records) Append(r *schemas.Record, _ time.Time) error {
	c <- *r
	return nil
}

// rig has both clients, pointed at a gateway.
type rig struct {
	*testing.T
	records   records
	openai    openai.Client
	anthropic anthropic.Client
}

// eachWay runs a test through the proxy and in the middleware, with a service that compresses when it may, and one that does not.
func eachWay(t *testing.T, test func(r *rig)) { eachWayWith(t, configuration, test) }

func eachWayWith(t *testing.T, configuration string, test func(r *rig)) {
	for _, way := range []struct{ proxied, zipped bool }{{true, true}, {true, false}, {false, true}, {false, false}} {
		t.Run(fmt.Sprintf("%+v", way), func(t *testing.T) {
			cfg, _, err := config.Parse("tollbook.yaml", []byte(configuration))
			r := &rig{T: t, records: make(records, 8)}
			g := gateway.New(enforcer.New(must(rules.Compile(0, must(cfg, err))), enforcer.Options{}), r.records, gateway.Options{})
			handler := g.Wrap(modelAPI(way.zipped))
			if way.proxied {
				handler = must(g.Proxy(gateway.ProxyOptions{Upstream: serve(t, modelAPI(way.zipped))}))
			}
			url := serve(t, handler)
			r.openai = openai.NewClient(option.WithBaseURL(url+"/v1"), option.WithAPIKey(key), option.WithMaxRetries(0))
			r.anthropic = anthropic.NewClient(anthropicoption.WithoutEnvironmentDefaults(),
				anthropicoption.WithBaseURL(url), anthropicoption.WithAPIKey(key), anthropicoption.WithMaxRetries(0))
			test(r)
		})
	}
}

func serve(t *testing.T, handler http.Handler) (url string) {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func want[T comparable](r *rig, what string, got, want T) {
	if r.Helper(); got != want {
		r.Errorf("%s is %v, want %v", what, got, want)
	}
}

// wantCharged waits for the next record, since a client may leave at a stream's last event.
func (r *rig) wantCharged(input, cached, written, output int) {
	r.Helper()
	select {
	case record := <-r.records:
		want(r, "the record", fmt.Sprint(record.Billable(), record.Meters, record.UnreadMeters, record.Dimensions),
			fmt.Sprintf("true map[cache_write_tokens:%d cached_input_tokens:%d input_tokens:%d output_tokens:%d] [] map[model:%s]", written, cached, input, output, model))
	case <-time.After(30 * time.Second):
		r.Fatal("there is no record")
	}
}

func TestOpenAIChatCompletionsAreMetered(t *testing.T) {
	eachWay(t, func(r *rig) {
		params := openai.ChatCompletionNewParams{Model: "large", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hi")}}
		whole := must(r.openai.Chat.Completions.New(r.Context(), params))
		want(r, "the answer", whole.Choices[0].Message.Content, "Hello there")
		want(r, "the client's count of cache writes", whole.Usage.PromptTokensDetails.CacheWriteTokens, 30)
		r.wantCharged(10, 60, 30, 7)

		for _, options := range []openai.ChatCompletionStreamOptionsParam{{}, {IncludeUsage: openai.Bool(false)}, {IncludeUsage: openai.Bool(true)}} {
			params.StreamOptions = options
			stream := r.openai.Chat.Completions.NewStreaming(r.Context(), params)
			var answer openai.ChatCompletionAccumulator
			for stream.Next() {
				chunk := stream.Current()
				if answer.AddChunk(chunk); !options.IncludeUsage.Value && (len(chunk.Choices) == 0 || chunk.JSON.Usage.Raw() != "") {
					r.Errorf("the client did not ask for usage, and got %s", chunk.RawJSON())
				}
			}
			want(r, "the error", stream.Err(), nil)
			want(r, "the answer", answer.Choices[0].Message.Content, "Hello there")
			want(r, "whether the client has usage", answer.Usage.TotalTokens == 107, options.IncludeUsage.Value)
			r.wantCharged(10, 60, 30, 7)
		}
	})
}

func TestOpenAIResponsesAreMetered(t *testing.T) {
	eachWay(t, func(r *rig) {
		params := responses.ResponseNewParams{Model: "large", Input: responses.ResponseNewParamsInputUnion{OfString: openai.String("Hi")}}
		want(r, "the answer", must(r.openai.Responses.New(r.Context(), params)).OutputText(), "Hello there")
		r.wantCharged(10, 60, 30, 7)

		stream := r.openai.Responses.NewStreaming(r.Context(), params)
		var last responses.ResponseStreamEventUnion
		for stream.Next() {
			last = stream.Current()
		}
		want(r, "the error", stream.Err(), nil)
		want(r, "the client's count of cached tokens", last.AsResponseCompleted().Response.Usage.InputTokensDetails.CachedTokens, 60)
		r.wantCharged(10, 60, 30, 7)
	})
}

func TestOpenAIEmbeddingsAreMetered(t *testing.T) {
	eachWay(t, func(r *rig) {
		params := openai.EmbeddingNewParams{Model: "large", Input: openai.EmbeddingNewParamsInputUnion{OfString: openai.String("Hi")}}
		want(r, "the client's count", must(r.openai.Embeddings.New(r.Context(), params)).Usage.PromptTokens, 8)
		r.wantCharged(8, 0, 0, 0)
	})
}

func TestAnthropicMessagesAreMetered(t *testing.T) {
	eachWay(t, func(r *rig) {
		params := anthropic.MessageNewParams{
			Model: "large", MaxTokens: 100, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Hi"))},
		}
		whole := must(r.anthropic.Messages.New(r.Context(), params))
		stream, streamed := r.anthropic.Messages.NewStreaming(r.Context(), params), new(anthropic.Message)
		for stream.Next() {
			must(0, streamed.Accumulate(stream.Current()))
		}
		want(r, "the error", stream.Err(), nil)
		for _, message := range []*anthropic.Message{whole, streamed} {
			u := message.Usage
			want(r, "the answer", message.Content[0].Text, "Hello there")
			want(r, "the client's counts", [4]int64{u.InputTokens, u.CacheReadInputTokens, u.CacheCreationInputTokens, u.OutputTokens}, [4]int64{10, 60, 30, 7})
			r.wantCharged(10, 60, 30, 7)
		}
	})
}

func TestAClientThatLeavesAtTheFirstEventIsChargedInFull(t *testing.T) {
	eachWay(t, func(r *rig) {
		chat := r.openai.Chat.Completions.NewStreaming(r.Context(), openai.ChatCompletionNewParams{
			Model: slowModel, Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hi")},
		})
		want(r, "whether there is an event", chat.Next(), true)
		must(0, chat.Close())
		r.wantCharged(10, 60, 30, 7)

		messages := r.anthropic.Messages.NewStreaming(r.Context(), anthropic.MessageNewParams{
			Model: slowModel, MaxTokens: 100, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("Hi"))},
		})
		want(r, "whether there is an event", messages.Next(), true)
		must(0, messages.Close())
		r.wantCharged(10, 60, 30, 7)
	})
}
