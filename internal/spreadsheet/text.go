// Package spreadsheet keeps a user's text from acting as a formula in a CSV file.
package spreadsheet

import "strings"

// Text returns s, with a leading ' if a spreadsheet would evaluate it.
func Text(s string) string {
	if trimmed := strings.TrimLeft(s, " \t\r\n"); trimmed != "" && strings.ContainsAny(trimmed[:1], "=+-@") {
		return "'" + s
	}
	return s
}
