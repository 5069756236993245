package config

import (
	"encoding"
	"errors"
	"fmt"
	"math/big"
	"reflect"
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/tollbook/tollbook/internal/price"
)

const (
	curlyQuotes  = "“”‘’„"
	noBreakSpace = '\u00a0'

	curlyMessage   = `curly quotes, as a word processor writes them, are not quotes here; use " or '`
	noBreakMessage = "there is a no-break space (U+00A0) here, as text copied from a web page has; use ordinary spaces"
	commaAdvice    = "write a thousand as 1000 or 1_000, and a fraction with a point"
)

// checkTyping refuses curly quotes and no-break spaces around text, which YAML would keep as part of it.
func checkTyping(text string) error {
	first, _ := utf8.DecodeRuneInString(text)
	last, _ := utf8.DecodeLastRuneInString(text)
	switch {
	case strings.ContainsRune(curlyQuotes, first):
		return errors.New(curlyMessage)
	case first == noBreakSpace || last == noBreakSpace:
		return errors.New(noBreakMessage)
	}
	return nil
}

// setScalar reads text as the type of into asks. What YAML would make of the
// text does not matter, so quotes change nothing and 49.00 keeps its zeros.
func setScalar(into reflect.Value, text string) (err error) {
	if err := checkTyping(text); err != nil {
		return err
	}
	switch to := into.Addr().Interface().(type) {
	case *price.Decimal:
		return to.UnmarshalText([]byte(plainDecimal(text)))
	case encoding.TextUnmarshaler:
		return to.UnmarshalText([]byte(text))
	case *int64:
		*to, err = wholeNumber(text)
	case *int:
		var n int64
		n, err = wholeNumber(text)
		*to = int(n)
	case *bool:
		*to, err = truth(text)
	default:
		into.SetString(text)
	}
	return err
}

var (
	// The exponent is short because big.Rat would expand a long one.
	number       = regexp.MustCompile(`^[-+]?\d{1,30}(_\d{1,30}){0,10}(\.\d{1,30})?([eE][-+]?\d{1,2})?$`)
	grouped      = regexp.MustCompile(`^[-+]?\d+([,'’ \x{a0}\x{202f}]\d+)+(\.\d+)?$|^[-+]?[1-9]\d{0,2}(\.\d{3})+$`)
	leadingZeros = regexp.MustCompile(`^[-+]?0[\d_]`)
)

func parseNumber(text string) (*big.Rat, bool) {
	if !number.MatchString(text) {
		return nil, false
	}
	return new(big.Rat).SetString(strings.ReplaceAll(text, "_", ""))
}

func wholeNumber(text string) (int64, error) {
	switch n, ok := parseNumber(text); {
	case grouped.MatchString(text):
		return 0, fmt.Errorf("%.40q has a separator that means different things in different countries; write a thousand as 1000 or 1_000", text)
	case !ok:
		return 0, fmt.Errorf("expected a whole number, such as 100, found %.40q", text)
	case leadingZeros.MatchString(text):
		return 0, fmt.Errorf("%.40s has a leading zero, which some programs read as octal; remove it", text)
	case !n.IsInt():
		return 0, fmt.Errorf("%.40s is not a whole number; round it or, for a slow rate, use a longer period, such as rate: 1, per: 2s", text)
	case !n.Num().IsInt64():
		return 0, fmt.Errorf("%.40s is too large; use at most 15 digits", text)
	default:
		return n.Num().Int64(), nil
	}
}

// plainDecimal rewrites 1_000 and 1.5e-05, which is how many programs print a
// small price, without losing a digit. Other text is left for Decimal to judge.
func plainDecimal(text string) string {
	n, ok := parseNumber(text)
	switch {
	case !ok:
		return text
	case !strings.ContainsAny(text, "eE"):
		return strings.ReplaceAll(text, "_", "")
	}
	digits, _ := n.FloatPrec()
	return n.FloatString(digits)
}

func truth(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("expected true or false, found %.40q", text)
}
