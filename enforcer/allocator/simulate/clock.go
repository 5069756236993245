package simulate

import (
	"container/heap"
	"time"
)

const secondUS = int64(time.Second / time.Microsecond)

// clock is virtual time, which jumps from one event to the next.
type clock struct {
	nowUS  int64
	events events
	count  uint64
}

type event struct {
	atUS  int64
	order uint64 // among events of one instant
	do    func()
}

type events []*event

func (e events) Len() int { return len(e) }
func (e events) Less(i, j int) bool {
	return e[i].atUS < e[j].atUS || e[i].atUS == e[j].atUS && e[i].order < e[j].order
}
func (e events) Swap(i, j int) { e[i], e[j] = e[j], e[i] }
func (e *events) Push(x any)   { *e = append(*e, x.(*event)) }
func (e *events) Pop() any {
	last := (*e)[len(*e)-1]
	*e = (*e)[:len(*e)-1]
	return last
}

func (c *clock) after(delayUS int64, do func()) {
	c.count++
	heap.Push(&c.events, &event{c.nowUS + max(delayUS, 0), c.count, do})
}

// RunUntil lets everything happen that is due up to a time.
func (c *clock) RunUntil(atUS int64) {
	for len(c.events) > 0 && c.events[0].atUS <= atUS {
		next := heap.Pop(&c.events).(*event)
		c.nowUS = next.atUS
		next.do()
	}
	c.nowUS = max(c.nowUS, atUS)
}
