package cli

import (
	"bufio"
	"cmp"
	"encoding/json"
	"fmt"
	"io"

	"github.com/spf13/pflag"
)

// printer writes results to standard output in the format of --format, and remarks to standard error.
type printer struct {
	format         choice
	stdout, stderr io.Writer
}

func (out *printer) addFlags(flags *pflag.FlagSet) {
	out.format = choice{"table", []string{"table", "json", "csv"}}
	flags.Var(&out.format, "format", "how to print results")
}

// say writes a line to standard error. If that fails, there is nowhere left to report it.
func (out *printer) say(format string, args ...any) {
	_, _ = fmt.Fprintf(out.stderr, format+"\n", args...)
}

func (out *printer) sayEach(lines []string) {
	for _, line := range lines {
		out.say("%s", line)
	}
}

// write puts content on standard output as it is, whatever the format.
func (out *printer) write(content []byte) error {
	_, err := out.stdout.Write(content)
	return asOutputError(err)
}

// view lays a result out for the formats other than JSON, and has the remarks that go with it.
type view struct {
	// rows is the CSV. Unless text is set, people see it too, or ifEmpty if it has no rows.
	rows    *table
	ifEmpty string
	text    func(page)

	before, after []string // lines for standard error
	caption       string   // a line for standard error that introduces the text
	next          string   // the --after of the next page, if there is one
	failure       error    // what the command fails with, once the result is printed
}

// show prints a result in the format asked for.
func show[T any](out *printer, result T, v view) (err error) {
	out.sayEach(v.before)
	switch out.format.value {
	case "json":
		err = jsonEncoder(out.stdout, "").Encode(result)
	case "csv":
		err = v.rows.writeCSV(out.stdout)
	default:
		if v.caption != "" {
			out.say("%s", v.caption)
		}
		p := page{bufio.NewWriter(out.stdout)}
		if v.text != nil {
			v.text(p)
		} else {
			p.listing(v.rows, v.ifEmpty)
		}
		err = p.out.Flush()
	}
	out.sayEach(v.after)
	if v.next != "" && out.format.value != "json" {
		out.say("There are more. Raise --limit, or go on with --after %s", v.next)
	}
	return cmp.Or(asOutputError(err), v.failure)
}

// sentence is a view's text that is one line.
func sentence(format string, args ...any) func(page) {
	return func(p page) { p.line(format, args...) }
}

// labelled makes the server's messages into remarks such as "note: ...".
func labelled(label string, messages []string) (lines []string) {
	for _, message := range messages {
		lines = append(lines, label+": "+printable(message))
	}
	return lines
}

// secretView puts the secret alone on standard output, so that a shell can capture it.
func secretView(what, id, secret string, notices []string) view {
	return view{
		rows: newTable("id", what).add(text(id), text(secret)), text: sentence("%s", secret),
		before: labelled("note", notices), caption: fmt.Sprintf("This is %s %s. It is shown only now.", what, printable(id)),
	}
}

// jsonEncoder indents, with prefix before each line but the first.
func jsonEncoder(w io.Writer, prefix string) *json.Encoder {
	encoder := json.NewEncoder(w)
	encoder.SetIndent(prefix, "  ")
	encoder.SetEscapeHTML(false)
	return encoder
}

// outputError is a failure to write a result.
type outputError struct{ error }

func (e outputError) Unwrap() error { return e.error }

// asOutputError wraps the error of a write to standard output, so that a closed pipe is not reported as a failure.
func asOutputError(err error) error {
	if err != nil {
		return outputError{err}
	}
	return nil
}
