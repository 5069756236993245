package allocator

// Covers reports whether a time is in a ceiling's period.
func (l *Limit) Covers(nowUS int64) bool {
	fromUS := l.periodFromUS()
	return fromUS <= nowUS && nowUS < fromUS+l.PerUS
}
