package store

import (
	"encoding/json"
	"maps"
	"reflect"
	"slices"

	"github.com/tollbook/tollbook/enforcer/rules"
)

var (
	identityKey       = objectKey{kindSetting, "identity"}
	trustedProxiesKey = objectKey{kindSetting, "trusted_proxies"}
)

// mergeSettings merges each setting, and returns them all as they are to be.
// whole says that the file has all the objects that it used to have.
func (m *fileMerge) mergeSettings(whole bool) (rules.Settings, error) {
	var written, dropped, left []objectKey
	for key := range m.written {
		if key.kind == kindSetting {
			written = append(written, key)
		}
	}
	for key, f := range m.filed {
		switch {
		case key.kind != kindSetting || m.written[key] != nil:
		case m.stored[key].Body == nil, f.file == builtInFile && !m.hasDefaultSettings():
			m.remember[key] = filed{}
		case m.dropsSetting(f, len(written) > 0, whole):
			dropped = append(dropped, key)
		case m.owns(f) && !m.following:
			left = append(left, key)
		}
	}
	for _, keys := range [][]objectKey{written, dropped, left} {
		slices.SortFunc(keys, objectKey.compare)
	}

	merged := fieldsOf(m.settings.Body)
	var removed []objectKey
	// identity sorts before trusted_proxies, so it is settled by the time that is dropped.
	for _, key := range slices.Concat(written, dropped) {
		if key == trustedProxiesKey && m.written[key] == nil && fieldsOf(merged[identityKey.id])["tenant_header"] != nil {
			m.notef("trusted_proxies is not in the file, but is kept because identity needs it")
			continue
		}
		if m.written[key] != nil && m.passesOver(key) {
			m.note(key, nil, 0)
			continue
		}
		s, err := m.sidesOf(key)
		if err != nil {
			return rules.Settings{}, err
		}
		if f := m.filed[key]; s.file != nil && (f.file != m.opts.File || f.file == "") && !m.dropsSetting(f, true, whole) {
			s.keepUnsaid(settingShapes[key.id]) // another file wrote the setting
		}
		if merged[key.id] = m.merge(key, s); s.file != nil {
			m.note(key, s.file, 0)
			continue
		}
		if m.remember[key] = (filed{}); m.filed[key].file != builtInFile {
			removed = append(removed, key)
		} else if !m.admitsAnybody() {
			m.notef("the file has no credential and no anonymous plan, so callers without a key now get 401")
		}
	}
	maps.DeleteFunc(merged, func(_ string, value json.RawMessage) bool { return value == nil })
	m.wanted[settingsKey] = encode(merged)
	settings, err := rules.Decode[rules.Settings](rules.Object{Kind: rules.KindSettings, Body: m.wanted[settingsKey]})
	if len(removed) > 0 {
		m.notef("no longer in the file, and so removed: %s", named(removed, true))
	}
	if len(left) > 0 {
		m.notef("not in the file but still in force: %s; --prune removes what the file used to have", named(left, true))
	}
	if settings.EnforceOff {
		m.notef("enforcement is off, and stays so until: tollbook enforce on")
	}
	return settings, err
}

// dropsSetting reports whether a setting that the file lacks was taken out of it. The
// alternative is that the file is a partial one, which must leave the setting alone.
// hasSettings says that the file has other settings, and whole that it has all its earlier objects.
func (m *fileMerge) dropsSetting(f filed, hasSettings, whole bool) bool {
	switch {
	case f.file == builtInFile, m.prunes(f):
		return true
	case f.file == m.opts.File && f.file == "": // files with no name can be told apart only by what they say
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

// admitsAnybody reports whether the file itself gives some caller a way in.
func (m *fileMerge) admitsAnybody() bool {
	for key := range m.written {
		if key.kind == rules.KindCredential || key == identityKey && m.cfg.Identity.TenantHeader != "" {
			return true
		}
	}
	return false
}
