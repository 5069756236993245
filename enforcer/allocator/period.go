package allocator

// Covers reports whether a time is in a ceiling's period.
func (l *Limit) Covers(nowUS int64) bool {
	fromUS := l.periodFromUS()
	return fromUS <= nowUS && nowUS < fromUS+l.PerUS
}

// DistanceUS is how far a time is from the start of a ceiling's period.
func (l *Limit) DistanceUS(timeUS int64) int64 {
	return max(timeUS-l.periodFromUS(), l.periodFromUS()-timeUS)
}
