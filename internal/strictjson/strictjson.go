// Package strictjson reads the JSON of configuration, in which an unknown key is an error.
package strictjson

import (
	"bytes"
	"encoding/json"
	"errors"
)

// Decode refuses unknown keys: one from a newer version may be a limit
// that would otherwise go unenforced without a word.
func Decode[T any](data []byte, into *T) error {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.DisallowUnknownFields()
	if err := dec.Decode(into); err != nil {
		return err
	}
	if len(bytes.TrimSpace(data[dec.InputOffset():])) > 0 {
		return errors.New("text follows the JSON value")
	}
	return nil
}

// List is a list that may be written as its only element.
type List[T any] []T

// UnmarshalJSON implements [json.Unmarshaler].
func (l *List[T]) UnmarshalJSON(data []byte) error {
	if bytes.HasPrefix(data, []byte("[")) || string(data) == "null" {
		return Decode(data, (*[]T)(l))
	}
	*l = make(List[T], 1)
	return Decode(data, &(*l)[0])
}
