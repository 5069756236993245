package rules_test

import (
	"strings"
	"testing"

	"github.com/tollbook/tollbook/enforcer/rules/config"
)

func TestInvoicingTakesOnlyWhatADocumentCanCarry(t *testing.T) {
	for invoicing, want := range map[string]string{
		`{prefix: ACME-2027-, credit_note_prefix: 27K, days_to_pay: 0}`: "",
		`{seller: {name: Æble ApS, tax_id: 0012345678}}`:                "",
		`{prefix: "2027"}`:                     "cannot be a prefix",
		`{prefix: INV/}`:                       "cannot be a prefix",
		`{prefix: A.B-}`:                       "cannot be a prefix",
		`{prefix: cn-}`:                        "the other kind of document",
		`{prefix: A-, credit_note_prefix: a-}`: "two documents would have one number",
		`{days_to_pay: -1}`:                    "out of range",
		`{seller: {tax_id: DK1}}`:              "needs a name",
		`{seller: {name: A, address: "a\0"}}`:  "printable text",
	} {
		_, _, err := config.Parse("test.yaml", []byte("anonymous: {plan: p}\nplans: {p: {}}\ninvoicing: "+invoicing))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", invoicing, err, want)
		}
	}
}
