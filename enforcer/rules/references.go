package rules

import (
	"fmt"
	"slices"
)

// symbol counts the objects that define a name and those that refer to it, so
// that a change is checked without looking at any object outside it.
type symbol struct{ defined, used int32 }

// Kinds of symbol that are defined within an object.
const (
	kindRoute Kind = "route"
	kindLimit Kind = "limit"
	kindHost  Kind = "host"
)

func symbolOf(kind Kind, names ...string) ID { return idOf(string(kind)).with(idOf(names...)) }

func (s *Snapshot) defines(kind Kind, names ...string) bool {
	return s.symbols.get(symbolOf(kind, names...)).defined > 0
}

// links are what an object has added to the symbols, which is undone when the object is removed.
type links struct{ defines, uses []ID }

// removal is a definition that an edit or a delete took away.
type removal struct {
	symbol ID
	at     place
}

func (b *builder) count(id ID, defined, used int32) symbol {
	s := b.symbols.get(id)
	s = symbol{s.defined + defined, s.used + used}
	b.symbols.set(id, s)
	return s
}

func (b *builder) define(l *links, id ID) symbol {
	l.defines = append(l.defines, id)
	return b.count(id, 1, 0)
}

// use refers to a symbol, and reports whether it is defined. Objects are added in
// the order of their kinds, so no later object can define it.
func (b *builder) use(l *links, id ID) bool {
	l.uses = append(l.uses, id)
	return b.count(id, 0, 1).defined > 0
}

func (b *builder) usePlan(l *links, p place, name string) {
	if !b.use(l, symbolOf(KindPlan, name)) {
		p.missingf("there is no plan %.60q; name one from plans", name)
	}
}

func (b *builder) unlink(l links, p place) {
	for _, id := range l.uses {
		b.count(id, 0, -1)
	}
	for _, id := range l.defines {
		b.count(id, -1, 0)
		b.removed = append(b.removed, removal{id, p})
	}
}

// defineLimits keeps limits' names apart from rules' ids, because a response lists them together.
func (b *builder) defineLimits(l *links, p place, quotas []*Quota) {
	for _, q := range quotas {
		b.define(l, symbolOf(kindLimit, q.Name))
		if b.rules.get(idOf(q.Name)) != nil {
			p.failf("%q is the id of a rule; give the limit another name", q.Name)
		}
	}
}

// checkRemoved reports each name that the change removes while other objects still refer to it.
func (b *builder) checkRemoved() {
	var last []string
	for _, w := range b.removed {
		if s := b.symbols.get(w.symbol); s.defined == 0 && s.used > 0 && !slices.Equal(w.at.path, last) {
			w.at.failf("%s to what this change removes; change or delete those first", referrers(s.used))
			last = w.at.path
		}
	}
}

// Unreferenced divides objects that are to be deleted, along with some other changes,
// into those that can go and those that something which stays refers or belongs to.
// Both come in the order of their kinds. Whether the changes are valid is for [Snapshot.Apply] to say.
func (s *Snapshot) Unreferenced(changes, deletions []Object) (free, needed []Object) {
	b := newBuilder(s)
	for _, o := range latest(changes) {
		if names := o.names(); names != nil {
			b.remove(o.Kind, names)
			b.addAll([]Object{o})
			b.problems = nil
		}
	}
	// Each kind refers only to those before it, so an object's referrers are dealt with before it is.
	for _, o := range slices.Backward(latest(deletions)) {
		if names := o.names(); names == nil || b.referred(o.Kind, names) {
			needed = append(needed, o)
		} else {
			b.remove(o.Kind, names)
			free = append(free, o)
		}
	}
	slices.Reverse(free)
	slices.Reverse(needed)
	return free, needed
}

// referred reports whether an object defines a name that is in use, and that no other object defines.
func (b *builder) referred(kind Kind, names []string) bool {
	own := map[ID]int32{symbolOf(kind, names...): 1}
	if i, found := b.findService(names[0]); found && kind == KindService {
		clear(own)
		for _, id := range b.services[i].defines {
			own[id]++
		}
	}
	for id, times := range own {
		if s := b.symbols.get(id); s.used > 0 && s.defined <= times {
			return true
		}
	}
	return false
}

// RulesNaming returns, in order, the ids of the rules whose scope names a tenant.
func (s *Snapshot) RulesNaming(tenant string) (ids []string) {
	symbol := symbolOf(KindTenant, tenant)
	for r := range s.rules.values() {
		if slices.Contains(r.uses, symbol) {
			ids = append(ids, r.Name)
		}
	}
	slices.Sort(ids)
	return ids
}

func referrers(n int32) string {
	if n == 1 {
		return "1 other object still refers"
	}
	return fmt.Sprintf("%d other objects still refer", n)
}

const noRoute = "there is no route %.60q; write it exactly as in the service's routes"
