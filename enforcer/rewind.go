package enforcer

import "time"

// Rewind brings back the counters that a wrong clock took into the future. Call it when
// the clock has been set back to now. Nothing is refilled: a bucket keeps its level and
// refills from now on, and a ceiling takes what it has spent back into the present period.
func (e *Enforcer) Rewind(now time.Time) {
	for i := range e.shards {
		e.shards[i].rewind(now.UnixMicro())
	}
}

func (s *shard) rewind(nowUS int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.evictedUS = min(s.evictedUS, nowUS)
	for slot := int32(1); slot <= s.slots; slot++ {
		if c := s.at(slot); c.size != 0 {
			c.atUS = min(c.atUS, nowUS)
			c.annex().savedUS = min(c.annex().savedUS, nowUS)
		}
	}
}

// rewound reports whether a ceiling's period is one that the clock has gone back from.
// Only Rewind leaves a counter's time before its period.
func (c *counter) rewound(nowUS int64) bool {
	return max(c.atUS, nowUS) < c.spanUS-graceUS
}

// returnTo moves a rewound ceiling to the period that it was rewound into. It adds the use
// of its previous period, unless that is known to be an earlier one.
func (c *counter) returnTo(fromUS, toUS int64) {
	a := c.annex()
	if beforeToUS := int64(a.debt); beforeToUS == 0 || beforeToUS > fromUS {
		c.whole = min(c.whole+a.before, mostSpent)
	}
	a.before, a.debt, c.spanUS, c.part = 0, 0, fromUS, uint64(toUS)
}
