package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"sort"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxBisectBytes bounds the files that are parsed again to place a syntax error.
//
// Parsers that report the exact line do not fit. goccy/go-yaml takes quadratic time in a
// mapping's keys, and yaml/v4 refuses files that have always loaded, such as one with
// a { } that goes on in an unindented line.
const maxBisectBytes = 256 << 10

const emptyFile = "the file has no settings; write {} if it is meant to have none"

// parseDocument returns the one document in a file, or why there is none.
func parseDocument(name string, data []byte) (*yaml.Node, *Problem) {
	if len(data) > MaxBytes {
		return nil, &Problem{Message: fmt.Sprintf("the file is larger than the limit of %d MiB", MaxBytes>>20)}
	}
	text, _, err := transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return nil, &Problem{Message: fmt.Sprintf("%v; save the file as UTF-8", err)}
	}
	line := 0
	for l := range bytes.Lines(text) {
		line++
		if !utf8.Valid(l) || bytes.IndexByte(l, 0) >= 0 {
			return nil, &Problem{Line: line, Message: "this is not UTF-8 text; save the file as UTF-8"}
		}
	}
	// A parsed value takes some 170 bytes, so a file of tiny ones is refused unparsed.
	for _, opener := range []string{"\n", ",", "[", "{", "- ", "? ", ": "} {
		if bytes.Count(text, []byte(opener)) > MaxValues {
			return nil, &Problem{Message: fmt.Sprintf("the file has more than the limit of %d lines or values", MaxValues)}
		}
	}
	switch {
	case len(bytes.TrimSpace(text)) == 0:
		return nil, &Problem{Message: emptyFile}
	case bytes.HasPrefix(text, []byte("```")):
		return nil, &Problem{Line: 1, Message: "the file starts with a Markdown fence; remove the ``` lines at its start and end"}
	case strings.EqualFold(filepath.Ext(name), ".json") || json.Valid(text):
		return parseJSON(text)
	}
	return parseYAML(text)
}

func parseYAML(text []byte) (*yaml.Node, *Problem) {
	documents, err := yamlDocuments(text)
	switch {
	case err != nil:
		return nil, explainYAML(text, err)
	case len(documents) == 0:
		return nil, &Problem{Message: emptyFile}
	case len(documents) > 1:
		return nil, &Problem{Line: documents[1].Line, Message: "a second YAML document starts here; remove the --- and keep all settings in one"}
	}
	return documents[0].Content[0], nil
}

// yamlDocuments returns the first two documents that are not empty.
func yamlDocuments(text []byte) ([]*yaml.Node, error) {
	var documents []*yaml.Node
	for decoder := yaml.NewDecoder(bytes.NewReader(text)); len(documents) < 2; {
		document := new(yaml.Node)
		if err := decoder.Decode(document); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, err
		}
		if len(document.Content) > 0 && !isEmpty(document.Content[0]) {
			documents = append(documents, document)
		}
	}
	return documents, nil
}

var (
	yamlError = regexp.MustCompile(`^yaml: (?:line (\d+): )?(.*)`)
	tabIndent = regexp.MustCompile(`^ *\t`)
	bareStar  = regexp.MustCompile(`:\s+\*\s*([,}#]|$)`)
	tightKey  = regexp.MustCompile(`^[\s-]*[\w-]+:[^\s/]`)
)

// explainYAML turns the parser's error into a line and a likely cause.
func explainYAML(text []byte, err error) *Problem {
	parts := yamlError.FindStringSubmatch(err.Error())
	if parts == nil {
		return &Problem{Message: err.Error()}
	}
	lines := bytes.SplitAfter(text, []byte("\n"))
	line, _ := strconv.Atoi(parts[1])
	if len(text) <= maxBisectBytes {
		// The parser names the line where the enclosing block began, which may be
		// pages away. The fault is on the first line that brings about this error.
		line = 1 + sort.Search(len(lines), func(i int) bool {
			_, prefixErr := yamlDocuments(bytes.Join(lines[:i+1], nil))
			return prefixErr != nil && prefixErr.Error() == err.Error()
		})
	}
	line = min(max(line, 1), len(lines))
	// A key that lacks its colon or space is noticed only on the next line.
	source, before := string(lines[line-1]), string(lines[max(line-2, 0)])
	message := "not valid YAML: " + parts[2]
	switch {
	case tabIndent.MatchString(source):
		message = "this line is indented with a tab; YAML allows only spaces"
	case strings.ContainsAny(source, curlyQuotes):
		message = curlyMessage
	case strings.ContainsRune(source+before, noBreakSpace):
		message = noBreakMessage
	case bareStar.MatchString(source):
		message = `a bare * starts an alias in YAML; write "*" in quotes`
	case tightKey.MatchString(source):
		message += "; put a space after the key's colon"
	case tightKey.MatchString(before):
		line, message = line-1, message+"; put a space after the key's colon"
	case strings.Contains(parts[2], "expected ','"):
		message += `; close the bracket, and put quotes around a value that has { } [ ] or a comma in it, as in "GET /users/{id}"`
	case !strings.Contains(parts[2], "anchor"):
		message += "; check the indentation, colons and quotes here and on the line before"
	}
	return &Problem{Line: line, Message: message}
}

// parseJSON reads JSON into YAML's nodes. YAML's own parser would refuse some
// of it, such as the surrogate pairs with which many programs escape an emoji.
func parseJSON(text []byte) (*yaml.Node, *Problem) {
	var syntax *json.SyntaxError
	if err := json.Unmarshal(text, new(json.RawMessage)); errors.As(err, &syntax) {
		at := max(syntax.Offset-1, 0)
		message := "not valid JSON: " + err.Error()
		switch found, _ := utf8.DecodeRune(text[at:]); {
		case strings.ContainsRune(curlyQuotes, found):
			message = curlyMessage
		case found == noBreakSpace:
			message = noBreakMessage
		case found == '/' || found == '#':
			message = "JSON has no comments; remove this one, or write the file as YAML"
		case found == '\'':
			message = `JSON has no single quotes; use "`
		case (found == '}' || found == ']') && bytes.HasSuffix(bytes.TrimSpace(text[:at]), []byte(",")):
			message = fmt.Sprintf("JSON allows no comma before %c; remove it", found)
		}
		return nil, &Problem{Line: 1 + bytes.Count(text[:at], []byte("\n")), Message: message}
	}

	decoder := json.NewDecoder(bytes.NewReader(text))
	decoder.UseNumber()
	open := []*yaml.Node{{}}
	for line, counted := 1, int64(0); ; {
		token, err := decoder.Token()
		if err != nil { // the text is valid, so this is its end
			return open[0].Content[0], nil
		}
		line += bytes.Count(text[counted:decoder.InputOffset()], []byte("\n"))
		counted = decoder.InputOffset()
		node, parent := &yaml.Node{Kind: yaml.ScalarNode, Line: line}, open[len(open)-1]
		switch token {
		case json.Delim('}'), json.Delim(']'):
			open = open[:len(open)-1]
			continue
		case json.Delim('{'):
			node.Kind, open = yaml.MappingNode, append(open, node)
		case json.Delim('['):
			node.Kind, open = yaml.SequenceNode, append(open, node)
		case nil:
			node.Tag = nullTag
		default:
			node.Value, node.Style = fmt.Sprint(token), yaml.DoubleQuotedStyle
		}
		parent.Content = append(parent.Content, node)
	}
}
