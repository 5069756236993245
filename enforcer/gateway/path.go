package gateway

import (
	"net/url"
	"path"
	"strings"
)

// resolveDots rewrites a path that has . or .. segments, escaped or not, to the
// one that was decided. An upstream that took /files/../cheap at its word would
// otherwise serve /files/ at the price of /cheap. Other paths stay as they came.
func resolveDots(u *url.URL) {
	if !strings.Contains(u.Path, "/.") {
		return
	}
	segments, dotted := strings.Split(u.EscapedPath(), "/"), false
	for i, segment := range segments {
		if plain, _ := url.PathUnescape(segment); plain == "." || plain == ".." {
			segments[i], dotted = plain, true
		}
	}
	if !dotted {
		return
	}
	u.RawPath = path.Clean(strings.Join(segments, "/"))
	if u.RawPath != "/" && segments[len(segments)-1] == "" {
		u.RawPath += "/"
	}
	u.Path, _ = url.PathUnescape(u.RawPath) // EscapedPath's escapes are valid
}
