package metering

// This file judges whether a request's size bounds its input. A token stands for at least one byte of text, so
// it does unless the request has something other than text. A type that is not known here counts as that.

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

const (
	// framingTokens allows for what a provider puts around any request, and toolPromptTokens
	// for the instructions that it adds about tools or a format. Anthropic's are some hundreds.
	framingTokens    = 128
	toolPromptTokens = 1024
	// maxContentDepth is deeper than the makers' content nests. It keeps the search linear.
	maxContentDepth = 8
)

var (
	// textTypes are the messages and parts whose text is all in the request.
	textTypes = []string{
		"message", "text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking", "search_result",
		"tool_use", "tool_result", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output",
	}
	// mediaTypes are the parts whose bytes say nothing of their tokens.
	mediaTypes = []string{"image", "image_url", "input_image", "input_audio", "document", "file", "input_file"}
	// mediaKeys bring media into a part that has no type, as do the keys that end in _url.
	mediaKeys = []string{"audio", "input_audio", "file", "file_id", "image", "images"}
	// clientTools are the types of tool that the request describes in full, and that the client runs.
	clientTools = []string{"function", "custom"}
)

// input is what a request has besides text.
type input struct {
	refers bool // to more than its bytes show
	// repeats says that the provider may run the model more than once, as it does for a tool of its own.
	repeats    bool
	instructed bool // the provider adds instructions
	advised    bool // by another model: see unreadAdvisor
	mediaBytes int
}

// fold gives a key as the most lenient decoder would match it, for which ſ is an s.
func fold(key string) string { return strings.ToLower(strings.ToUpper(key)) }

// note takes one member of the request's object, by its folded key.
func (in *input) note(key string, value gjson.Result) {
	if value.Type == gjson.Null {
		return
	}
	switch key {
	case "messages", "input", "system", "instructions":
		in.noteContent(value, 0)
	case "previous_response_id", "conversation", "thread", "web_search_options", "data_sources":
		in.refers = true
	case "prompt":
		in.refers = in.refers || value.IsObject() // a stored one
	case "container", "mcp_servers", "fallbacks", "compaction":
		in.repeats = in.repeats || value.Raw != "[]"
	case "context_management":
		// Anthropic's edits that clear old content only shorten the input.
		in.repeats = in.repeats || value.IsArray() && value.Raw != "[]" ||
			hasType(value.Get("edits"), func(name string) bool { return !strings.HasPrefix(name, "clear_") })
	case "tools":
		in.instructed = true
		in.advised = in.advised || hasType(value, func(name string) bool { return strings.HasPrefix(name, "advisor") })
		in.repeats = in.repeats || hasType(value, func(name string) bool { return !slices.Contains(clientTools, name) })
	case "functions", "response_format", "text", "output_config", "output_format":
		in.instructed = true
	}
}

// hasType reports whether some object in a list has a type that matches, under any spelling of the key.
func hasType(list gjson.Result, matches func(string) bool) (found bool) {
	for _, item := range list.ForEach {
		for key, value := range item.ForEach {
			found = found || fold(key.Str) == "type" && value.Type != gjson.Null && matches(value.Str)
		}
	}
	return found
}

// noteContent takes a message, a part of one, or a list of either. It does not look into a tool's arguments, which are text whatever their keys.
func (in *input) noteContent(content gjson.Result, depth int) {
	switch {
	case content.Type != gjson.JSON:
	case depth > maxContentDepth:
		in.refers = true
	case content.IsArray():
		for _, item := range content.ForEach {
			in.noteContent(item, depth+1)
		}
	default:
		in.notePart(content, depth)
	}
}

func (in *input) notePart(part gjson.Result, depth int) {
	var hasID, isText, isMedia bool
	for key, value := range part.ForEach {
		switch name := fold(key.Str); {
		case value.Type == gjson.Null:
		case name == "type":
			isText = key.Str == name && slices.Contains(textTypes, value.Str)
			isMedia = slices.Contains(mediaTypes, value.Str)
			in.refers = in.refers || !isText
		case name == "content", name == "output":
			in.noteContent(value, depth+1)
		case name == "id":
			hasID = true
		case strings.HasSuffix(name, "_url"), slices.Contains(mediaKeys, name):
			in.refers = true
		}
	}
	in.refers = in.refers || hasID && !isText // a reference to a stored item needs no type
	if isMedia {
		in.mediaBytes += len(part.Raw)
	}
}

// tokens returns the most input of a request of this size. routeMax is for one that refers to more.
func (in *input) tokens(size int, routeMax uint64) uint64 {
	tokens := uint64(max(size-in.mediaBytes, 0)) + framingTokens
	if in.instructed {
		tokens += toolPromptTokens
	}
	if in.refers || in.repeats {
		return max(tokens, routeMax)
	}
	return tokens
}
