package store

import (
	"bytes"
	"cmp"
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
	"github.com/tollbook/tollbook/internal/sqlrows"
)

const (
	// namedInNotice is how many objects a notice names before it only counts.
	namedInNotice = 5
	// countedInNotice is how far it counts, so that a small file costs little in a large store.
	countedInNotice = 250
	maxFileName     = 256
)

// Apply merges a file into the store, in one snapshot or, if nothing differs, none.
//
// The store remembers what a file last said of each object. A field that cfg has
// changed or dropped since then is changed or removed, and every other field stays
// as it is stored. If the API has changed the same field, the error wraps
// [Conflicts]. If the outcome would not be valid, it wraps [rules.Problems].
//
// Objects that cfg lacks stay, unless opts.Prune is set or they are the
// defaults of a new store. Unless shadow_for is 0 or opts.AsWritten is set, a
// rule is enforced only through [Store.Promote], and tightened only by force.
// Credentials whose keys are revoked are left out, and enforcement stays on or off.
func (s *Store) Apply(ctx context.Context, cfg *rules.Config, opts Options) (Result, error) {
	return s.applyFile(ctx, &fileMerge{cfg: cfg, opts: opts})
}

// Follow is [Store.Apply] for a file that is given at every start. What was taken
// out of the file is pruned. What has stayed the same in it is left alone, so a
// restart undoes no change, not even one that another file made.
func (s *Store) Follow(ctx context.Context, cfg *rules.Config, opts Options) (Result, error) {
	return s.applyFile(ctx, &fileMerge{cfg: cfg, opts: opts, following: true})
}

func (s *Store) applyFile(ctx context.Context, m *fileMerge) (Result, error) {
	if name := m.opts.File; len(name) > maxFileName || !utf8.ValidString(name) || strings.ContainsFunc(name, unicode.IsControl) {
		return Result{}, sqlrows.Invalidf("%.40q cannot be a file's name; use up to %d bytes of printable text", name, maxFileName)
	}
	result, err := s.write(ctx, m.opts, func(tx *sql.Tx, head uint64) (Result, error) {
		m.store, m.tx, m.head = s, tx, head
		return m.plan(ctx)
	})
	if _, invalid := errors.AsType[rules.Problems](err); invalid && len(m.differing) > 0 {
		err = fmt.Errorf("%w\nThe API has changed or deleted %s; --overwrite puts back what the file says", err, listKeys(m.differing, true))
	}
	if err != nil {
		return Result{}, fmt.Errorf("apply the configuration: %w", err)
	}
	return result, nil
}

// fileMerge works out the changes of one file, within the write's transaction.
// Its maps hold objects and, in place of the settings object, each setting.
type fileMerge struct {
	store     *Store
	tx        *sql.Tx
	head      uint64
	cfg       *rules.Config
	opts      Options
	following bool // called by Follow

	written  map[objectKey]json.RawMessage // what the file says
	applied  map[objectKey]lastApplied     // what files said before
	stored   map[objectKey]Stored
	settings Stored
	// resembles has the files of which this one repeats at least half, and so may be a later version.
	resembles map[string]bool

	wanted   map[objectKey]json.RawMessage // the outcome; nil deletes
	remember map[objectKey]lastApplied     // what to store for the next apply; the zero value forgets

	conflicts Conflicts
	notices   []string
	// differing are the objects that stay unlike the file, because the API changed them.
	differing []objectKey
}

func (m *fileMerge) plan(ctx context.Context) (result Result, err error) {
	m.wanted, m.remember = map[objectKey]json.RawMessage{}, map[objectKey]lastApplied{}
	if err := m.read(ctx); err != nil {
		return result, err
	}
	lacking, all, err := m.readLacking(ctx)
	if err != nil {
		return result, err
	}
	settings, err := m.mergeSettings(all && len(lacking) == 0)
	if err != nil {
		return result, err
	}
	if err := m.mergeObjects(ctx, shadowFor(settings)); err != nil {
		return result, err
	}
	if len(m.conflicts) > 0 {
		return result, m.conflicts
	}
	if result.Changes, err = m.changes(); err != nil {
		return result, err
	}
	deletions, err := m.prune(ctx, result.Changes, lacking, all)
	if err != nil {
		return result, err
	}
	result.Changes = append(result.Changes, deletions...)
	if len(m.differing) > 0 {
		m.notef("changed or deleted through the API, and left so: %s; --overwrite puts back what the file says", listKeys(m.differing, true))
	}
	result.Notices, result.skipsShadow = m.notices, m.opts.AsWritten || shadowFor(settings) == 0
	maps.DeleteFunc(m.remember, func(key objectKey, f lastApplied) bool { return reflect.DeepEqual(f, m.applied[key]) })
	// The ids are checked first, since one that is too long would not fit the table's index.
	if err := checkIDs(result.Changes); err != nil {
		return result, err
	}
	return result, saveApplied(ctx, m.tx, m.remember)
}

func (m *fileMerge) notef(format string, args ...any) {
	m.notices = append(m.notices, fmt.Sprintf(format, args...))
}

// read fetches what the store holds and remembers of the file's objects, and of all settings.
func (m *fileMerge) read(ctx context.Context) (err error) {
	m.written, m.applied, m.stored = map[objectKey]json.RawMessage{}, map[objectKey]lastApplied{}, map[objectKey]Stored{}
	var keys []objectKey
	for _, o := range m.cfg.Objects() {
		if key := (objectKey{o.Kind, o.ID}); key == settingsKey {
			maps.Copy(m.written, splitSettings(o.Body))
		} else {
			keys, m.written[key] = append(keys, key), o.Body
		}
	}
	if m.settings, err = latest(ctx, m.tx, settingsKey); err != nil {
		return err
	}
	for key, value := range splitSettings(m.settings.Body) {
		m.stored[key] = Stored{Object: rules.Object{Body: value}}
	}
	err = inBatches(keys, func(w sqlrows.Where) error { return selectApplied(ctx, m.tx, m.applied, w.SQL(), w.Args...) })
	if err == nil {
		err = m.readStored(ctx, keys)
	}
	if err == nil {
		err = selectApplied(ctx, m.tx, m.applied, "kind = $1", string(kindSetting))
	}
	if err == nil {
		err = m.readResemblance(ctx)
	}
	if err == nil {
		err = m.becomeSuccessor(ctx, keys)
	}
	return err
}

func (m *fileMerge) readStored(ctx context.Context, keys []objectKey) error {
	for _, key := range keys {
		m.stored[key] = Stored{Object: rules.Object{Kind: key.kind, ID: key.id}}
	}
	return inBatches(keys, func(w sqlrows.Where) error {
		found, err := sqlrows.Collect(ctx, m.tx, (*Stored).fields, selectLatest+w.SQL(), w.Args...)
		for _, o := range found {
			m.stored[objectKey{o.Kind, o.ID}] = o
		}
		return err
	})
}

// changes lists the objects whose merged bodies are not the stored ones, in the order of their kinds.
func (m *fileMerge) changes() (changes []controldb.Change, err error) {
	m.stored[settingsKey] = m.settings
	for _, key := range slices.SortedFunc(maps.Keys(m.wanted), objectKey.compare) {
		old := m.stored[key]
		if key.kind == kindSetting || bytes.Equal(old.Body, m.wanted[key]) {
			continue
		}
		was, wasErr := canonical(key.kind, old.Body)
		is, err := canonical(key.kind, m.wanted[key])
		if err = cmp.Or(wasErr, err); err != nil {
			return nil, err
		}
		if !bytes.Equal(was, is) {
			changes = append(changes, old.change(is))
		}
	}
	return changes, nil
}

// listKeys names the first few objects. all says that keys has every one there is.
func listKeys(keys []objectKey, all bool) string {
	var names []string
	for _, key := range keys[:min(len(keys), namedInNotice)] {
		names = append(names, fmt.Sprintf("%s %q", key.kind, key.id))
	}
	switch more := len(keys) - len(names); {
	case more > 0 && all:
		names = append(names, fmt.Sprintf("and %d more", more))
	case more > 0:
		names = append(names, fmt.Sprintf("and at least %d more", more))
	}
	return strings.Join(names, ", ")
}
