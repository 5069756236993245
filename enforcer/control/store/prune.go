package store

// What becomes of the objects that a file used to have.

import (
	"context"
	"maps"
	"math"
	"slices"

	"github.com/tollbook/tollbook/enforcer/control/controldb"
	"github.com/tollbook/tollbook/enforcer/rules"
)

// owns reports whether something was last written by this file, or by one that it succeeds.
func (m *fileMerge) owns(f filed) bool { return f.file == m.opts.File || f.successor == m.opts.File }

// prunes reports whether something is to be deleted if the file lacks it.
func (m *fileMerge) prunes(f filed) bool {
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
	found := map[objectKey]filed{}
	if err := selectFiled(ctx, m.tx, found, condition+` LIMIT $2`, m.opts.File, limit); err != nil {
		return nil, false, err
	}
	all = int64(len(found)) < limit
	if m.prunes(filed{file: builtInFile}) {
		if err := selectFiled(ctx, m.tx, found, `file = $1`, builtInFile); err != nil {
			return nil, false, err
		}
	}
	maps.DeleteFunc(found, func(key objectKey, _ filed) bool { return key.kind == kindSetting || m.written[key] != nil })
	maps.Copy(m.filed, found)
	lacking = slices.SortedFunc(maps.Keys(found), objectKey.compare)
	if err := m.readStored(ctx, lacking); err != nil {
		return nil, false, err
	}
	return slices.DeleteFunc(lacking, func(key objectKey) bool {
		gone := m.stored[key].Body == nil
		if gone {
			m.remember[key] = filed{}
		}
		return gone
	}), all, nil
}

// prune returns the deletions that go with a file's other changes, and says what it keeps.
func (m *fileMerge) prune(ctx context.Context, changes []controldb.Change, lacking []objectKey, all bool) (deletions []controldb.Change, err error) {
	var left, foreign, used []objectKey
	var candidates []rules.Object
	for _, key := range lacking {
		f := m.filed[key]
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
		} else if m.remember[key] = (filed{}); f.file != builtInFile {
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
			deletions, m.remember[key] = append(deletions, m.stored[key].change(nil)), filed{}
		}
		for _, o := range needed {
			used = append(used, objectKey{o.Kind, o.ID})
		}
	}
	if len(left) > 0 && !m.following {
		m.notef("not in the file but still in force: %s; --prune deletes what the file used to have", named(left, all))
	}
	if len(foreign) > 0 {
		m.notef("not in the file, but kept because no file made them: %s; delete them through the API", named(foreign, true))
	}
	if len(used) > 0 {
		m.notef("not in the file, but kept because other objects belong or refer to them: %s; they are pruned once those are gone", named(used, true))
	}
	return deletions, nil
}
