package billing

import (
	"fmt"
	"regexp"
	"strings"

	currencysigns "golang.org/x/text/currency"

	"github.com/tollbook/tollbook/internal/price"
)

var (
	// typedAmount splits an amount into what stands before its digits, the digits with their marks, and what follows.
	typedAmount  = regexp.MustCompile(`^([^0-9.,]*)([0-9.,](?:.*[0-9.])?)([^0-9]*)$`)
	inThousands  = regexp.MustCompile(`^[1-9][0-9]{0,2}([, '’][0-9]{3})+(\.[0-9]*)?$`)
	decimalComma = regexp.MustCompile(`^[0-9. '’]*,[0-9]+$`)
	oneComma     = regexp.MustCompile(`^[0-9]+,[0-9]+$`)
	groupMarks   = strings.NewReplacer(",", "", " ", "", "'", "", "’", "")
)

// ReadAmount reads an amount as people type it: with spaces around it, marks between its thousands, and the sign or the
// code of its currency. Decimals follow a point. With no currency it reads a bare number.
func ReadAmount(typed, currency string) (amount price.Decimal, err error) {
	refuse := func(why string, args ...any) (price.Decimal, error) {
		return "", fmt.Errorf("%.40q is not an amount; %s", typed, fmt.Sprintf(why, args...))
	}
	parts := typedAmount.FindStringSubmatch(strings.Join(strings.Fields(typed), " "))
	if parts == nil {
		return refuse("write it in digits, such as 1200.50")
	}
	before, digits, after := strings.TrimSpace(parts[1]), parts[2], strings.TrimSpace(parts[3])
	if strings.ContainsAny(before+after, "-−(") {
		return refuse("it cannot be below 0, so leave out the minus sign or the brackets")
	}
	for _, mark := range []string{before, after} {
		if mark != "" && currency == "" {
			return refuse("leave out %.10q", mark)
		} else if mark != "" && !namesCurrency(mark, currency) {
			return refuse("it must be in %s, and %.10q does not stand for that", currency, mark)
		}
	}
	switch decimals, _ := price.MinorUnits(currency); {
	case inThousands.MatchString(digits) && oneComma.MatchString(digits) && decimals == 3:
		return refuse("in %s it may mean %s or %s, so write one of those", currency, groupMarks.Replace(digits), strings.Replace(digits, ",", ".", 1))
	case inThousands.MatchString(digits):
		digits = groupMarks.Replace(digits)
	case decimalComma.MatchString(digits):
		return refuse("a comma can only separate thousands, so put a point before the decimals, as in 1200.50")
	}
	if len(digits) > 1 && digits[0] == '.' {
		digits = "0" + digits
	}
	if amount.UnmarshalText([]byte(strings.TrimSuffix(digits, "."))) != nil {
		return refuse("write up to 18 digits on each side of one point, such as 1200.50")
	}
	return amount, nil
}

// namesCurrency reports whether a mark is a currency's code, or one of its signs.
func namesCurrency(mark, currency string) bool {
	if strings.EqualFold(mark, currency) {
		return true
	}
	unit, err := currencysigns.ParseISO(currency)
	return err == nil && (mark == fmt.Sprint(currencysigns.Symbol(unit)) || mark == fmt.Sprint(currencysigns.NarrowSymbol(unit)))
}
