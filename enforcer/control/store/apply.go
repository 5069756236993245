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
	"github.com/tollbook/tollbook/enforcer/control/nodewire"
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
		err = fmt.Errorf("%w\nThe API has changed or deleted %s; --overwrite puts back what the file says", err, named(m.differing, true))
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
	following bool

	written  map[objectKey]json.RawMessage // what the file says
	filed    map[objectKey]filed           // what files said before
	stored   map[objectKey]Stored
	settings Stored
	// resembles has the files of which this one repeats at least half, and so may be a later version.
	resembles map[string]bool

	wanted   map[objectKey]json.RawMessage // the outcome; nil deletes
	remember map[objectKey]filed

	conflicts Conflicts
	notices   []string
	// differing are the objects that stay unlike the file, because the API changed them.
	differing []objectKey
}

func (m *fileMerge) plan(ctx context.Context) (result Result, err error) {
	m.wanted, m.remember = map[objectKey]json.RawMessage{}, map[objectKey]filed{}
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
		m.notef("changed or deleted through the API, and left so: %s; --overwrite puts back what the file says", named(m.differing, true))
	}
	result.Notices, result.skipsShadow = m.notices, m.opts.AsWritten || shadowFor(settings) == 0
	maps.DeleteFunc(m.remember, func(key objectKey, f filed) bool { return f.equal(m.filed[key]) })
	// The ids are checked first, since one that is too long would not fit the table's index.
	if err := guardIDs(result.Changes); err != nil {
		return result, err
	}
	return result, saveFiled(ctx, m.tx, m.remember)
}

func (m *fileMerge) notef(format string, args ...any) {
	m.notices = append(m.notices, fmt.Sprintf(format, args...))
}

// read fetches what the store holds and remembers of the file's objects, and of all settings.
func (m *fileMerge) read(ctx context.Context) (err error) {
	m.written, m.filed, m.stored = map[objectKey]json.RawMessage{}, map[objectKey]filed{}, map[objectKey]Stored{}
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
	err = inBatches(keys, func(w sqlrows.Where) error { return selectFiled(ctx, m.tx, m.filed, w.SQL(), w.Args...) })
	if err == nil {
		err = m.readStored(ctx, keys)
	}
	if err == nil {
		err = selectFiled(ctx, m.tx, m.filed, "kind = $1", string(kindSetting))
	}
	if err == nil {
		err = m.readResemblance(ctx)
	}
	if err == nil {
		err = m.succeed(ctx, keys)
	}
	return err
}

// readResemblance tells a renamed or edited file from one that only changes a small part of another.
func (m *fileMerge) readResemblance(ctx context.Context) error {
	repeated := map[string]int{}
	for key := range m.written {
		if f := m.filed[key]; f.body != nil {
			repeated[f.file]++
		}
	}
	m.resembles = map[string]bool{}
	for file, n := range repeated {
		var total int
		err := m.tx.QueryRowContext(ctx, `SELECT count(*) FROM (SELECT 1 FROM rules_filed WHERE file = $1 LIMIT $2) AS enough`, file, int64(2*n+1)).Scan(&total)
		if err != nil {
			return err
		}
		m.resembles[file] = total <= 2*n
	}
	return nil
}

// amends reports whether the file writes an object of another file, of which it is no later version.
func (m *fileMerge) amends(f filed) bool {
	return f.body != nil && f.file != m.opts.File && f.file != builtInFile && !m.resembles[f.file] && (!m.opts.Serving || !f.served)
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

// succeed makes this file the successor of those that it resembles, and whose objects
// it now writes. So a file that was renamed or copied can prune what it has dropped,
// while one that changes a small part of another prunes nothing of the rest.
func (m *fileMerge) succeed(ctx context.Context, keys []objectKey) error {
	earlier := map[string]bool{}
	for _, key := range keys {
		if f := m.filed[key]; f.body != nil && f.file != m.opts.File && f.file != builtInFile && m.resembles[f.file] && !m.passesOver(key) {
			earlier[f.file] = true
		}
	}
	for file := range earlier {
		if _, err := m.tx.ExecContext(ctx, `UPDATE rules_filed SET successor = $1 WHERE file = $2 OR successor = $2`, m.opts.File, file); err != nil {
			return err
		}
	}
	for key, f := range m.filed {
		if earlier[f.file] || earlier[f.successor] {
			f.successor = m.opts.File
			m.filed[key] = f
		}
	}
	return nil
}

// passesOver reports whether the file leaves an object to another file that wrote it last.
// It does if it only names an object or repeats a setting, or if it is followed and has not changed it.
func (m *fileMerge) passesOver(key objectKey) bool {
	f, body := m.filed[key], m.written[key]
	if f.body == nil || f.file == m.opts.File || f.file == builtInFile {
		return false
	}
	if m.following && f.followed != "" {
		// What came from a file with no name becomes this file's, if they agree.
		return f.followed == digestOf(string(body)) && (f.file != "" || !sameJSON(f.body, body))
	}
	if key.kind == kindSetting {
		return f.file != "" && bytes.Equal(f.body, body) && m.opts.Resolution != Overwrite
	}
	return len(fieldsOf(body)) == 0 && m.stored[key].Body != nil && (key.kind == rules.KindTenant || !m.opts.Prune)
}

// sidesOf returns the three versions of something that the file says.
func (m *fileMerge) sidesOf(key objectKey) (s sides, err error) {
	f := m.filed[key]
	s = sides{f.body, m.written[key], m.stored[key].Body}
	if key.kind != kindSetting {
		var saidErr error
		s.said, saidErr = canonical(key.kind, s.said)
		s.stored, err = canonical(key.kind, s.stored)
		err = cmp.Or(saidErr, err)
	}
	if f.file == builtInFile && !bytes.Equal(s.said, s.stored) {
		s.said = nil // a default that the API has replaced counts as the API's own
	}
	return s, err
}

// merge returns what an object or a setting is to be, and notes where that is not what the file says.
func (m *fileMerge) merge(key objectKey, s sides) json.RawMessage {
	merged, conflicts := mergeObject(key, s, m.opts.Resolution)
	m.conflicts = append(m.conflicts, conflicts...)
	if !bytes.Equal(merged, s.file) {
		overwritten, _ := mergeObject(key, s, Overwrite)
		if !sameJSON(merged, overwritten) {
			m.differing = append(m.differing, key)
		}
	}
	return merged
}

// sameJSON reports whether two values differ in nothing but the order of their fields.
func sameJSON(a, b json.RawMessage) bool {
	var x, y any
	_, _ = json.Unmarshal(a, &x), json.Unmarshal(b, &y) // an absent value stays nil
	return reflect.DeepEqual(x, y)
}

// note remembers what the file said of an object or a setting.
func (m *fileMerge) note(key objectKey, said json.RawMessage, made uint64) {
	f := m.filed[key]
	if !m.passesOver(key) {
		if m.following || f.followed != "" && f.file == m.opts.File {
			f.followed = digestOf(string(m.written[key]))
		}
		f.body, f.file, f.successor, f.made = said, m.opts.File, m.opts.File, made
	}
	f.served = f.served || m.opts.Serving
	m.remember[key] = f
}

// mergeObjects merges all but the settings. wait is the time that a rule must spend in shadow.
func (m *fileMerge) mergeObjects(ctx context.Context, wait rules.Duration) error {
	revokedNow, revokedBefore, err := m.revoked(ctx)
	if err != nil {
		return err
	}
	var leftOut, onlyNamed, amended []objectKey
	for _, key := range slices.SortedFunc(maps.Keys(m.written), objectKey.compare) {
		if key.kind == kindSetting {
			continue
		}
		old, f := m.stored[key], m.filed[key]
		if m.passesOver(key) {
			if !m.following && key.kind != rules.KindTenant && len(fieldsOf(f.body)) > 0 {
				onlyNamed = append(onlyNamed, key)
			}
			m.note(key, nil, 0)
			continue
		}
		s, err := m.sidesOf(key)
		if err != nil {
			return err
		}
		if m.amends(f) && s.keepUnsaid(objectShapes[key.kind]) {
			amended = append(amended, key)
		}
		said := s.file
		switch isCredential := key.kind == rules.KindCredential; {
		case isCredential && revokedNow[key.id]:
			leftOut = append(leftOut, key)
		case key.kind == rules.KindRule:
			m.wanted[key], said = m.mergeRule(key, s, wait)
		case isCredential && revokedBefore[key.id] && s.stored == nil:
			m.wanted[key] = s.file // a new key in place of a revoked one is no conflict
		default:
			m.wanted[key] = m.merge(key, s)
		}
		if old.Body == nil && m.wanted[key] != nil {
			f.made = old.Version + 1
		} else if f.file == builtInFile && !old.BuiltIn() {
			f.made = 0
		}
		m.note(key, said, f.made)
	}
	if len(onlyNamed) > 0 {
		m.notef("empty in this file, and so left as another file wrote them: %s", named(onlyNamed, true))
	}
	if len(amended) > 0 {
		m.notef("also in another file, whose other fields stay: %s", named(amended, true))
	}
	if len(leftOut) > 0 {
		m.notef("left out because the key has been revoked, which is final: %s; take it out of the file", named(leftOut, true))
	}
	return nil
}

// revoked returns the ids of the credentials whose keys are revoked, as the file has them now and as it had them before.
func (m *fileMerge) revoked(ctx context.Context) (now, before map[string]bool, err error) {
	var written, said []rules.Object
	for key, body := range m.written {
		if key.kind == rules.KindCredential && !bytes.Equal(body, m.stored[key].Body) {
			written = append(written, rules.Object{Kind: key.kind, ID: key.id, Body: body})
			said = append(said, rules.Object{Kind: key.kind, ID: key.id, Body: m.filed[key].body})
		}
	}
	if now, err = revokedAmong(ctx, m.tx, written); err == nil {
		before, err = revokedAmong(ctx, m.tx, said)
	}
	return now, before, err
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

type objectKey struct {
	kind rules.Kind
	id   string
}

// compare puts each kind after those that it refers to.
func (k objectKey) compare(other objectKey) int {
	return cmp.Or(nodewire.Rank(k.kind)-nodewire.Rank(other.kind), strings.Compare(k.id, other.id))
}

// named lists the first few objects. all says that keys has every one there is.
func named(keys []objectKey, all bool) string {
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
