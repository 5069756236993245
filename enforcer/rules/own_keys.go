package rules

import "strings"

// maxOwnKeys bounds [Plan.OwnKeys].
const maxOwnKeys = 100

// SharesMark joins the name of a key that a tenant has made to that of the credential whose limits it
// shares, as in web-1~~ci. It is part of the name so that a record alone says which counters it has spent.
const SharesMark = "~~"

// CountedAs returns the credential whose limits a credential spends: the name before [SharesMark], or else its own.
func CountedAs(credential string) string {
	if shared, _, _ := strings.Cut(credential, SharesMark); shared != "" {
		return shared
	}
	return credential
}

func checkOwnKeys(p place, n int) {
	if n < 0 || n > maxOwnKeys {
		p.failf("%d is out of range; give how many keys a tenant may have, up to %d, or leave it out", n, maxOwnKeys)
	}
}
