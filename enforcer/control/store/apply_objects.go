package store

// How each object and each setting of a config file is merged with the store.

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"reflect"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
)

// threeWayOf returns the three versions of something that the file says.
func (m *fileMerge) threeWayOf(key objectKey) (s threeWay, err error) {
	f := m.applied[key]
	s = threeWay{f.body, m.written[key], m.stored[key].Body}
	if key.kind != kindSetting {
		var baseErr error
		s.base, baseErr = canonical(key.kind, s.base)
		s.stored, err = canonical(key.kind, s.stored)
		err = cmp.Or(baseErr, err)
	}
	if f.file == builtInFile && !bytes.Equal(s.base, s.stored) {
		s.base = nil // a default that the API has replaced counts as the API's own
	}
	return s, err
}

// merge returns what an object or a setting is to be, and notes where that is not what the file says.
func (m *fileMerge) merge(key objectKey, s threeWay) json.RawMessage {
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
		old, f := m.stored[key], m.applied[key]
		if m.leavesToOtherFile(key) {
			if !m.following && key.kind != rules.KindTenant && len(fieldsOf(f.body)) > 0 {
				onlyNamed = append(onlyNamed, key)
			}
			m.record(key, nil, 0)
			continue
		}
		s, err := m.threeWayOf(key)
		if err != nil {
			return err
		}
		if m.amends(f) && s.keepOmitted(objectShapes[key.kind]) {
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
		m.record(key, said, f.made)
	}
	if len(onlyNamed) > 0 {
		m.notef("empty in this file, and so left as another file wrote them: %s", listKeys(onlyNamed, true))
	}
	if len(amended) > 0 {
		m.notef("also in another file, whose other fields stay: %s", listKeys(amended, true))
	}
	if len(leftOut) > 0 {
		m.notef("left out because the key has been revoked, which is final: %s; take it out of the file", listKeys(leftOut, true))
	}
	return nil
}

// revoked returns the ids of the credentials whose keys are revoked, as the file has them now and as it had them before.
func (m *fileMerge) revoked(ctx context.Context) (now, before map[string]bool, err error) {
	var written, said []rules.Object
	for key, body := range m.written {
		if key.kind == rules.KindCredential && !bytes.Equal(body, m.stored[key].Body) {
			written = append(written, rules.Object{Kind: key.kind, ID: key.id, Body: body})
			said = append(said, rules.Object{Kind: key.kind, ID: key.id, Body: m.applied[key].body})
		}
	}
	if now, err = revokedAmong(ctx, m.tx, written); err == nil {
		before, err = revokedAmong(ctx, m.tx, said)
	}
	return now, before, err
}

// mergeRule merges a rule of a file, and returns what to remember of it. Its mode is
// merged apart from its other fields, since only a promotion may enforce it.
func (m *fileMerge) mergeRule(key objectKey, s threeWay, wait rules.Duration) (merged, said json.RawMessage) {
	written, last, stored := m.cfg.Rules[key.id].Mode, modeOf(s.base), modeOf(s.stored)
	merged = m.merge(key, threeWay{withMode(s.base, ""), withMode(s.file, ""), withMode(s.stored, "")})
	mode, remembered := cmp.Or(written, rules.Shadow), written
	switch {
	case merged == nil, m.opts.AsWritten, written == stored:
	case stored != "" && written == "":
		mode = stored
	case stored != "" && written == last && m.opts.Resolution != Overwrite:
		if mode = stored; stored == rules.Enforce {
			m.notef("rule %q is written as SHADOW but has been promoted since, and stays enforced; write ENFORCE in the file", key.id)
		} else {
			m.notef("rule %q is written as ENFORCE but has been put back in SHADOW since, and stays there until it is promoted", key.id)
		}
	case written == rules.Enforce && wait > 0:
		// The mode has not taken effect, so it is not remembered, and counts as new at the next apply.
		mode, remembered = rules.Shadow, ""
		m.notef("rule %q is written as ENFORCE but is in SHADOW, and refuses nothing; once it has been unchanged for %v, run: tollbook rules promote %[1]q", key.id, wait)
	case stored == rules.Enforce && s.base == nil && m.opts.Resolution == RefuseConflicts:
		m.conflicts = append(m.conflicts, Conflict{key.kind, key.id, "mode", encode(written), encode(stored)})
	}
	if merged != nil {
		merged = withMode(merged, mode)
	}
	return merged, withMode(s.file, remembered)
}

func modeOf(rule json.RawMessage) (mode rules.Mode) {
	_ = json.Unmarshal(fieldsOf(rule)["mode"], &mode) // it fails only if there is no mode
	return mode
}

// withMode returns a rule's body with this mode, or with none for "". An absent rule stays absent if it gets none.
func withMode(rule json.RawMessage, mode rules.Mode) json.RawMessage {
	if rule == nil && mode == "" {
		return nil
	}
	fields := fieldsOf(rule)
	if delete(fields, "mode"); mode != "" {
		fields["mode"] = encode(mode)
	}
	return encode(fields)
}

var (
	identityKey       = objectKey{kindSetting, "identity"}
	trustedProxiesKey = objectKey{kindSetting, "trusted_proxies"}
)

// mergeSettings merges each setting, and returns them all as they are to be.
// whole says that the file has all the objects that it used to have.
func (m *fileMerge) mergeSettings(whole bool) (rules.Settings, error) {
	var written, dropped, left []objectKey
	hasSettings := false
	for key := range m.written {
		if _, isEvent := key.eventType(); key.kind == kindSetting {
			written, hasSettings = append(written, key), hasSettings || !isEvent
		}
	}
	for key, f := range m.applied {
		switch {
		case key.kind != kindSetting || m.written[key] != nil:
		case m.stored[key].Body == nil, f.file == builtInFile && !m.hasDefaultSettings():
			m.remember[key] = lastApplied{}
		case m.dropsSetting(key, hasSettings, whole):
			dropped = append(dropped, key)
		case m.owns(f) && !m.following:
			left = append(left, key)
		}
	}
	for _, keys := range [][]objectKey{written, dropped, left} {
		slices.SortFunc(keys, objectKey.compare)
	}

	merged := flattenEvents(m.settings.Body)
	var removed []objectKey
	// identity sorts before trusted_proxies, so it has been merged by the time that trusted_proxies is dropped.
	for _, key := range slices.Concat(written, dropped) {
		if key == trustedProxiesKey && m.written[key] == nil && fieldsOf(merged[identityKey.id])["tenant_header"] != nil {
			m.notef("trusted_proxies is not in the file, but is kept because identity needs it")
			continue
		}
		if m.written[key] != nil && m.leavesToOtherFile(key) {
			m.record(key, nil, 0)
			continue
		}
		s, err := m.threeWayOf(key)
		if err != nil {
			return rules.Settings{}, err
		}
		if f := m.applied[key]; s.file != nil && (f.file != m.opts.File || f.file == "") && !m.dropsSetting(key, true, whole) {
			s.keepOmitted(shapeOf(key)) // another file wrote the setting
		}
		if merged[key.id] = m.merge(key, s); s.file != nil {
			m.record(key, s.file, 0)
			continue
		}
		if m.remember[key] = (lastApplied{}); m.applied[key].file != builtInFile {
			removed = append(removed, key)
		} else if !m.admitsCallers() {
			m.notef("the file has no credential and no anonymous plan, so callers without a key now get 401")
		}
	}
	m.wanted[settingsKey] = nestEvents(merged)
	settings, err := rules.Decode[rules.Settings](rules.Object{Kind: rules.KindSettings, Body: m.wanted[settingsKey]})
	if len(removed) > 0 {
		m.notef("no longer in the file, and so removed: %s", listKeys(removed, true))
	}
	if len(left) > 0 {
		m.notef("not in the file but still in force: %s; --prune removes what the file used to have", listKeys(left, true))
	}
	if settings.EnforceOff {
		m.notef("enforcement is off, and stays so until: tollbook enforce on")
	}
	return settings, err
}

// dropsSetting reports whether a setting that the file lacks was taken out of it. The
// alternative is that the file is a partial one, which must leave the setting alone.
// hasSettings says that the file has other settings, and whole that it has all its earlier objects.
func (m *fileMerge) dropsSetting(key objectKey, hasSettings, whole bool) bool {
	f := m.applied[key]
	switch _, isEvent := key.eventType(); {
	case f.file == builtInFile, m.prunes(f):
		return true
	case isEvent && m.written[key] == nil: // like a plan, a type of event stays until it is pruned
		return false
	case f.file == "" && m.opts.File == "": // files with no name can be told apart only by what they say
		return hasSettings && (whole || m.resembles[""])
	case f.file == m.opts.File:
		return hasSettings || whole
	}
	return m.owns(f) && hasSettings && whole && !m.following
}

// hasDefaultSettings reports whether the settings are still those of a new store.
func (m *fileMerge) hasDefaultSettings() bool {
	return reflect.DeepEqual(splitSettings(m.settings.Body), splitSettings(encode(rules.Default().Settings)))
}

// admitsCallers reports whether the file itself gives some caller a way in.
func (m *fileMerge) admitsCallers() bool {
	for key := range m.written {
		if key.kind == rules.KindCredential || key == identityKey && m.cfg.Identity.NamesTenants() {
			return true
		}
	}
	return false
}
