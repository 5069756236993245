package nodewire_test

import (
	"bytes"
	"errors"
	"io"
	"reflect"
	"testing"

	"github.com/tollbook/tollbook/enforcer/control/nodewire"
	"github.com/tollbook/tollbook/enforcer/rules"
)

var objects = []rules.Object{
	{Kind: rules.KindTenant, ID: "<a>\n\"é\"", Body: []byte(`{"plan":"team","name":"\u003cb\u003e"}`)},
	{Kind: rules.KindRule, ID: `{"crc32c":0}`},
}

func written(t *testing.T) (nodewire.Update, []byte) {
	var text bytes.Buffer
	u := nodewire.Update{Version: nodewire.Version{Number: 812, Mark: "M"}, Whole: true, Services: []string{"a"}, Objects: nodewire.Listed(objects)}
	if err := nodewire.Write(&text, u); err != nil {
		t.Fatal(err)
	}
	u.Objects = nil
	return u, text.Bytes()
}

func read(text []byte) (u nodewire.Update, objects []rules.Object, err error) {
	if u, err = nodewire.NewReader(bytes.NewReader(text)).Next(); err != nil {
		return u, nil, err
	}
	for o, err := range u.Objects {
		if err != nil {
			return u, nil, err
		}
		objects = append(objects, o)
	}
	u.Objects = nil
	return u, objects, nil
}

func TestAnUpdateIsReadAsItWasWritten(t *testing.T) {
	want, text := written(t)
	if u, got, err := read(text); err != nil || !reflect.DeepEqual(u, want) || !reflect.DeepEqual(got, objects) {
		t.Fatalf("from %s got %+v with %q: %v", text, u, got, err)
	}
}

func TestEveryCutAndEveryFlippedBitIsNoticed(t *testing.T) {
	_, text := written(t)
	for i := range text {
		if _, _, err := read(text[:i]); !errors.Is(err, nodewire.ErrCutShort) && (i > 0 || !errors.Is(err, io.EOF)) {
			t.Fatalf("cut at byte %d: %v", i, err)
		}
		for bit := range 8 {
			damaged := bytes.Clone(text)
			damaged[i] ^= 1 << bit
			if _, _, err := read(damaged); err == nil {
				t.Fatalf("bit %d of byte %d went unnoticed", bit, i)
			}
		}
	}
}
