package rules

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tollbook/tollbook/schemas"
)

// Names that the enforcer gives.
const (
	// OverflowPrefix starts the names of the limits that anonymous callers share
	// when there is no room for more counters.
	OverflowPrefix = "overflow:"
	// BalancePolicy names a prepaid balance.
	BalancePolicy = "prepaid-balance"
	// OwnCapPolicy names the spend limit that a tenant has set itself.
	OwnCapPolicy = "own-cap"
	// FirstReportPolicy lets a tenant have one request at a time on a route that has not yet shown how much a request uses.
	FirstReportPolicy = "first-report"
)

// The application and the credential of callers that have no credential of their own.
const (
	AnonymousName = "anonymous"
	ProxyName     = "proxy" // of a tenant that a trusted proxy names
)

// IsName reports whether text could name a plan, a tenant or a service.
func IsName(text string) bool { return isText(text) && text != Each }

func isText(name string) bool {
	return len(name) <= maxNameBytes && utf8.ValidString(name) && !strings.ContainsFunc(name, unprintable) &&
		strings.TrimFunc(name, isJoiner) != ""
}

func unprintable(r rune) bool { return !unicode.IsGraphic(r) && !isJoiner(r) }

// isJoiner reports whether r is invisible and yet part of a spelling: the joiners of
// Persian, Indic scripts and emoji, and the tags of flags such as Scotland's.
func isJoiner(r rune) bool { return r == '\u200c' || r == '\u200d' || (r >= 0xE0020 && r <= 0xE007F) }

// TenantName returns the tenant that a header's value stands for: the value itself
// if a tenant may have that name. Any other value gives its first printable characters
// and a hash of the whole, so that different values remain different tenants.
func TenantName(value string) string {
	if IsName(value) && !isAnonymous(value) {
		return value
	}
	const keptBytes = 64
	start := strings.Map(func(r rune) rune {
		if unprintable(r) {
			return -1
		}
		return r
	}, strings.ToValidUTF8(value[:min(len(value), keptBytes)], ""))
	hash := sha256.Sum256([]byte(value))
	return fmt.Sprintf("invalid:%s~%x", start, hash[:16])
}

func isAnonymous(tenant string) bool { return strings.HasPrefix(tenant, schemas.AnonymousPrefix) }
