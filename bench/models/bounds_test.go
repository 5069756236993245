package models

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go/v2"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/responses"
)

// A token of input costs 0.00001 and one of output 100, so the amount that a request needs shows both of its bounds.
var prepaid = strings.Replace(configuration, "tier: paid", `prepaid: true, price: {currency: USD, charges: [
  {name: In, meter: input_tokens, unit: "0.00001"}, {name: Out, meter: output_tokens, unit: "100"}]}`, 1)

const sized, referring = false, true

// wantRefused checks that a client shows the 402 of a request with so much output, whose input is small or else the route's most.
func (r *rig) wantRefused(err error, output int, refers bool) {
	r.Helper()
	<-r.records
	shown := ""
	if e, ok := errors.AsType[*openai.Error](err); ok && e.StatusCode == 402 && e.Code == "balance" {
		shown = e.Message
	} else if e, ok := errors.AsType[*anthropic.Error](err); ok && e.StatusCode == 402 && e.Type() == "billing_error" {
		shown = e.Error()
	}
	amount := fmt.Sprintf("up to %d.0", 100*output)
	if refers {
		amount = fmt.Sprintf("up to %d.00 USD", 100*output+10)
	}
	if !strings.Contains(shown, amount) || !strings.Contains(shown, "0.00 USD left") {
		r.Errorf("the client shows %q (%v), want %q", shown, err, amount)
	}
}

func TestTheClientsRequestsAreBoundedAndTheyShowThe402(t *testing.T) {
	eachWayWith(t, prepaid, func(r *rig) {
		chat := func(p openai.ChatCompletionNewParams, parts ...openai.ChatCompletionContentPartUnionParam) error {
			p.Model, p.Messages = "large", []openai.ChatCompletionMessageParamUnion{openai.UserMessage(append(parts, openai.TextContentPart("Hi")))}
			return r.openai.Chat.Completions.NewStreaming(r.Context(), p).Err()
		}
		r.wantRefused(chat(openai.ChatCompletionNewParams{}), 16_384, sized)
		r.wantRefused(chat(openai.ChatCompletionNewParams{MaxCompletionTokens: openai.Int(50), N: openai.Int(3)}), 150, sized)
		r.wantRefused(chat(openai.ChatCompletionNewParams{
			MaxTokens: openai.Int(9), Tools: []openai.ChatCompletionToolUnionParam{openai.ChatCompletionFunctionTool(openai.FunctionDefinitionParam{Name: "f"})},
		}), 9, sized)
		r.wantRefused(chat(openai.ChatCompletionNewParams{MaxTokens: openai.Int(9)},
			openai.ImageContentPart(openai.ChatCompletionContentPartImageImageURLParam{URL: "https://example.com/a.png"})), 9, referring)

		respond := func(p responses.ResponseNewParams) error {
			p.Model, p.MaxOutputTokens = "large", openai.Int(64)
			_, err := r.openai.Responses.New(r.Context(), p)
			return err
		}
		items := func(item responses.ResponseInputItemUnionParam) responses.ResponseNewParams {
			return responses.ResponseNewParams{Input: responses.ResponseNewParamsInputUnion{OfInputItemList: responses.ResponseInputParam{item}}}
		}
		r.wantRefused(respond(items(responses.ResponseInputItemParamOfMessage("Hi", "user"))), 64, sized)
		r.wantRefused(respond(items(responses.ResponseInputItemParamOfItemReference("msg_1"))), 64, referring)
		r.wantRefused(respond(responses.ResponseNewParams{PreviousResponseID: openai.String("resp_1")}), 64, referring)
		r.wantRefused(respond(responses.ResponseNewParams{Tools: []responses.ToolUnionParam{responses.ToolParamOfMcp("docs")}}), 64, referring)

		_, err := r.openai.Embeddings.New(r.Context(), openai.EmbeddingNewParams{Model: "large", Input: openai.EmbeddingNewParamsInputUnion{OfString: openai.String("Hi")}})
		r.wantRefused(err, 1, sized)

		message := func(block anthropic.ContentBlockParamUnion, tools ...anthropic.ToolUnionParam) error {
			_, err := r.anthropic.Messages.New(r.Context(), anthropic.MessageNewParams{
				Model: "large", MaxTokens: 100, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(block)}, Tools: tools,
			})
			return err
		}
		text := anthropic.NewTextBlock("Hi")
		r.wantRefused(message(text, anthropic.ToolUnionParam{OfTool: &anthropic.ToolParam{Name: "f"}}), 100, sized)
		r.wantRefused(message(anthropic.NewDocumentBlock(anthropic.Base64PDFSourceParam{Data: "JVBERi0="})), 100, referring)
		r.wantRefused(message(text, anthropic.ToolUnionParam{OfWebSearchTool20250305: &anthropic.WebSearchTool20250305Param{}}), 1000, referring)
	})
}

func TestTheClientsAreServedUnderASpendLimit(t *testing.T) {
	capped := strings.Replace(prepaid, "prepaid: true", `limits: {tenant: {spend: "2000000", per: month}}`, 1)
	eachWayWith(t, capped, func(r *rig) {
		stream := r.openai.Chat.Completions.NewStreaming(r.Context(), openai.ChatCompletionNewParams{
			Model: "large", Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("Hi")},
		})
		for stream.Next() {
		}
		want(r, "the error", stream.Err(), nil)
		want(r, "the spend", (<-r.records).Meters["gate:spend"].String(), "700.0001")
		must(r.openai.Responses.New(r.Context(), responses.ResponseNewParams{Model: "large"}))
		want(r, "the spend", (<-r.records).Meters["gate:spend"].String(), "700.0001")
	})
}
