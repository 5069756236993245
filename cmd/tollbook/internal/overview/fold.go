package overview

import (
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"golang.org/x/text/cases"
	"golang.org/x/text/unicode/norm"
)

// plainLetters has the letters that people type without their stroke, and that Unicode does not take apart.
var plainLetters = strings.NewReplacer("ø", "o", "æ", "ae", "œ", "oe", "ł", "l", "đ", "d", "ð", "d", "þ", "th", "ı", "i", "’", "'")

// fold drops case, accents and spaces, and what is invisible. It is done here and not in SQL, where SQLite and PostgreSQL differ.
func fold(text string) string {
	if strings.ContainsFunc(text, func(r rune) bool { return r >= utf8.RuneSelf }) {
		text = plainLetters.Replace(cases.Fold().String(norm.NFKD.String(text)))
	}
	return strings.Map(func(r rune) rune {
		switch {
		case unicode.IsSpace(r) || r >= utf8.RuneSelf && unicode.In(r, unicode.Mn, unicode.Cf):
			return -1
		case r >= utf8.RuneSelf && unicode.Is(unicode.Pd, r):
			return '-'
		}
		return unicode.ToLower(r)
	}, text)
}

// searchKey is the folded labels of a row, each between line ends. The first is the one that the row sorts by.
type searchKey string

func keyOf(labels ...string) searchKey {
	key := "\n"
	for _, label := range labels {
		if label != "" {
			key += fold(label) + "\n"
		}
	}
	return searchKey(key)
}

// words is a search's text, folded. With none, it matches every row.
type words []string

func wordsOf(text string) words {
	found := strings.Fields(text)
	for i := range found {
		found[i] = fold(found[i])
	}
	return slices.DeleteFunc(found, func(word string) bool { return word == "" })
}

// match reports whether each word is in one of the row's labels.
func (w words) match(key searchKey) bool {
	return !slices.ContainsFunc(w, func(word string) bool { return !strings.Contains(string(key), word) })
}

// Matcher returns a test of whether a row with some labels matches a search, for a list that is kept elsewhere.
func Matcher(search string) func(labels ...string) bool {
	w := wordsOf(search)
	return func(labels ...string) bool { return len(w) == 0 || w.match(keyOf(labels...)) }
}

// closeness is 2 if the words are all of a label, 1 if one starts with them, and otherwise 0.
func (w words) closeness() func(searchKey) int {
	start := "\n" + strings.Join(w, "")
	whole := start + "\n"
	return func(key searchKey) int {
		switch {
		case strings.Contains(string(key), whole):
			return 2
		case strings.Contains(string(key), start):
			return 1
		}
		return 0
	}
}
