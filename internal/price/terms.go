package price

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"

	"github.com/tollbook/tollbook/internal/civil"
	"github.com/tollbook/tollbook/internal/strictjson"
	"github.com/tollbook/tollbook/schemas"
)

// Price is what a plan costs from a date on.
type Price struct {
	From     civil.Date `json:"from,omitzero"`
	Currency string     `json:"currency"`
	Base     Decimal    `json:"base,omitempty"`
	Minimum  Decimal    `json:"minimum,omitempty"`
	Charges  []Charge   `json:"charges,omitempty"`
}

// Charge prices one meter, on some routes or on all.
type Charge struct {
	Name     string                  `json:"name"`
	Code     string                  `json:"code,omitempty"`
	API      strictjson.List[string] `json:"api,omitempty"`
	Meter    string                  `json:"meter,omitempty"` // units if empty
	Model    Model                   `json:"model,omitempty"` // unit if empty
	Unit     Decimal                 `json:"unit,omitempty"`
	Included int64                   `json:"included,omitempty"`
	Tiers    []TierTerms             `json:"tiers,omitempty"`
	Size     int64                   `json:"size,omitempty"`
	Amount   Decimal                 `json:"amount,omitempty"`
}

// Model is how a charge turns a quantity into money.
type Model string

// The models.
const (
	ModelUnit      Model = "unit"
	ModelGraduated Model = "graduated"
	ModelVolume    Model = "volume"
	ModelPackage   Model = "package"
)

// TierTerms is one step of a graduated or volume charge. The last has no UpTo.
type TierTerms struct {
	UpTo int64   `json:"up_to,omitempty"`
	Unit Decimal `json:"unit,omitempty"`
	Flat Decimal `json:"flat,omitempty"`
}

// Counts returns the charge's meter.
func (c *Charge) Counts() string { return cmp.Or(c.Meter, schemas.MeterUnits) }

// Covers reports whether the charge prices requests to a route.
func (c *Charge) Covers(api string) bool { return len(c.API) == 0 || slices.Contains(c.API, api) }

// Decimal is an amount of money as text, so that it never passes through a float.
type Decimal string

var decimalText = regexp.MustCompile(`^[0-9]{1,18}(\.[0-9]{1,18})?$`)

// UnmarshalText implements [encoding.TextUnmarshaler].
func (d *Decimal) UnmarshalText(text []byte) error {
	if !decimalText.Match(text) {
		return fmt.Errorf(`%.40q is not an amount; write up to 18 digits on each side of a point, such as "49.00"`, text)
	}
	*d = Decimal(text)
	return nil
}

// MarshalText implements [encoding.TextMarshaler].
func (d Decimal) MarshalText() ([]byte, error) { return []byte(d), nil }
