package store

// Which config file an object belongs to, and what becomes of it when that file drops it.

import (
	"bytes"
	"context"
	"encoding/json"
	"maps"
	"math"
	"slices"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// readResemblance tells a renamed or edited file from one that only changes a small part of another.
func (m *fileMerge) readResemblance(ctx context.Context) error {
	repeated := map[string]int{}
	for key := range m.written {
		if f := m.applied[key]; f.body != nil {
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
func (m *fileMerge) amends(f lastApplied) bool {
	return f.body != nil && f.file != m.opts.File && f.file != builtInFile && !m.resembles[f.file] && (!m.opts.Serving || !f.served)
}

// becomeSuccessor makes this file the successor of those that it resembles, and whose objects
// it now writes. So a file that was renamed or copied can prune what it has dropped,
// while one that changes a small part of another prunes nothing of the rest.
func (m *fileMerge) becomeSuccessor(ctx context.Context, keys []objectKey) error {
	earlier := map[string]bool{}
	for _, key := range keys {
		if f := m.applied[key]; f.body != nil && f.file != m.opts.File && f.file != builtInFile && m.resembles[f.file] && !m.leavesToOtherFile(key) {
			earlier[f.file] = true
		}
	}
	for file := range earlier {
		if _, err := m.tx.ExecContext(ctx, `UPDATE rules_filed SET successor = $1 WHERE file = $2 OR successor = $2`, m.opts.File, file); err != nil {
			return err
		}
	}
	for key, f := range m.applied {
		if earlier[f.file] || earlier[f.successor] {
			f.successor = m.opts.File
			m.applied[key] = f
		}
	}
	return nil
}

// leavesToOtherFile reports whether the file leaves an object to another file that wrote it last.
// It does if it only names an object or repeats a setting, or if it is followed and has not changed it.
func (m *fileMerge) leavesToOtherFile(key objectKey) bool {
	f, body := m.applied[key], m.written[key]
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

// record remembers what the file said of an object or a setting.
func (m *fileMerge) record(key objectKey, said json.RawMessage, made uint64) {
	f := m.applied[key]
	if !m.leavesToOtherFile(key) {
		if m.following || f.followed != "" && f.file == m.opts.File {
			f.followed = digestOf(string(m.written[key]))
		}
		f.body, f.file, f.successor, f.made = said, m.opts.File, m.opts.File, made
	}
	f.served = f.served || m.opts.Serving
	m.remember[key] = f
}

// owns reports whether something was last written by this file, or by one that it succeeds.
func (m *fileMerge) owns(f lastApplied) bool {
	return f.file == m.opts.File || f.successor == m.opts.File
}

// prunes reports whether something is to be deleted if the file lacks it.
func (m *fileMerge) prunes(f lastApplied) bool {
	switch {
	case f.file == builtInFile:
		return m.opts.Prune || m.head == controldb.FirstSnapshot
	case m.following:
		return f.file == m.opts.File && f.followed != "" || m.opts.Serving && (f.served || f.file == m.opts.File)
	}
	return m.opts.Prune && m.owns(f)
}

// readLacking returns the stored objects that the file used to have. If they will
// only be named in a notice, it may stop early, and all is then false.
func (m *fileMerge) readLacking(ctx context.Context) (lacking []objectKey, all bool, err error) {
	limit := int64(len(m.written) + countedInNotice)
	if m.opts.Prune || m.following {
		limit = math.MaxInt64
	}
	condition := `file = $1 OR successor = $1`
	if m.opts.Serving {
		condition += ` OR served`
	}
	found := map[objectKey]lastApplied{}
	if err := selectApplied(ctx, m.tx, found, condition+` LIMIT $2`, m.opts.File, limit); err != nil {
		return nil, false, err
	}
	all = int64(len(found)) < limit
	if m.prunes(lastApplied{file: builtInFile}) {
		if err := selectApplied(ctx, m.tx, found, `file = $1`, builtInFile); err != nil {
			return nil, false, err
		}
	}
	maps.DeleteFunc(found, func(key objectKey, _ lastApplied) bool { return key.kind == kindSetting || m.written[key] != nil })
	maps.Copy(m.applied, found)
	lacking = slices.SortedFunc(maps.Keys(found), objectKey.compare)
	if err := m.readStored(ctx, lacking); err != nil {
		return nil, false, err
	}
	return slices.DeleteFunc(lacking, func(key objectKey) bool {
		gone := m.stored[key].Body == nil
		if gone {
			m.remember[key] = lastApplied{}
		}
		return gone
	}), all, nil
}

// prune returns the deletions that go with a file's other changes, and says what it keeps.
func (m *fileMerge) prune(ctx context.Context, changes []controldb.Change, lacking []objectKey, all bool) (deletions []controldb.Change, err error) {
	var left, foreign, used []objectKey
	var candidates []rules.Object
	for _, key := range lacking {
		f := m.applied[key]
		if !m.prunes(f) {
			left = append(left, key)
			continue
		}
		made, err := madeByFile(ctx, m.tx, f, m.stored[key])
		if err != nil {
			return nil, err
		}
		if made {
			candidates = append(candidates, rules.Object{Kind: key.kind, ID: key.id})
		} else if m.remember[key] = (lastApplied{}); f.file != builtInFile {
			foreign = append(foreign, key)
		}
	}
	if len(candidates) > 0 {
		current, err := m.store.current(ctx, m.tx)
		if err != nil {
			return nil, err
		}
		free, needed := current.Unreferenced(objectsOf(changes), candidates)
		for _, o := range free {
			key := objectKey{o.Kind, o.ID}
			deletions, m.remember[key] = append(deletions, m.stored[key].change(nil)), lastApplied{}
		}
		for _, o := range needed {
			used = append(used, objectKey{o.Kind, o.ID})
		}
	}
	if len(left) > 0 && !m.following {
		m.notef("not in the file but still in force: %s; --prune deletes what the file used to have", listKeys(left, all))
	}
	if len(foreign) > 0 {
		m.notef("not in the file, but kept because no file made them: %s; delete them through the API", listKeys(foreign, true))
	}
	if len(used) > 0 {
		m.notef("not in the file, but kept because other objects belong or refer to them: %s; they are pruned once those are gone", listKeys(used, true))
	}
	return deletions, nil
}
