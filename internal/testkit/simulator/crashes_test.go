package simulator

import "testing"

// operation is something that takes several steps. Its set-up ends just before the first.
type operation struct {
	name         string
	setUp, start func(*world)
}

func operations() []operation {
	sharded := func(w *world) {
		w.useQueue(w.IntN(10))
		w.begin(2)
		w.settle()
	}
	firstUse := func(w *world) { w.begin(2) }
	issuing := func(c command) func(*world) { return func(w *world) { w.issue(c) } }
	all := []operation{
		{"first use of a queue", func(w *world) { w.useQueue(20) }, firstUse},
		{"first use of an exchange", (*world).useExchange, firstUse},
		{"swap", func(w *world) { w.useExchange(); w.begin(2); w.settle() }, issuing(swapInlet)},
		{"giving way", sharded, (*world).addBypasser},
		{"take-over", func(w *world) { w.useQueue(10); w.addBypasser(); w.begin(2); w.settle() }, (*world).dropBypassers},
		{"unsharding", sharded, issuing(unshard)},
		{"cancelling", func(w *world) {
			sharded(w)
			for _, m := range w.members {
				m.dropApp(false)
				m.dropApp(false)
			}
			w.runFor(3 * second)
			w.issue(reshapings[0])
			w.runFor(second)
		}, func(w *world) {
			w.issue(cancel)
			for _, m := range w.sidecars() {
				m.after(second, m.addApp)
			}
		}},
	}
	for _, c := range reshapings {
		all = append(all, operation{c.name, sharded, issuing(c)})
	}
	return all
}

// crashAtStep kills whoever takes an operation's nth step: before the broker acts, or before the answer.
func crashAtStep(op operation, n int, takesEffect bool) func(*world) {
	return func(w *world) {
		op.setUp(w)
		steps := 0
		w.rough = true
		w.onStep = func(by *member) bool {
			steps++
			if steps != n {
				return true
			}
			w.judge.tally["crashes"]++
			by.exit()
			by.disconnected = true
			return takesEffect
		}
		op.start(w)
		w.runFor(2 * second)
		w.publishing, w.rough = false, false
		w.join()
		w.rest(false, second)
		w.calm()
		w.rest(false, second)
	}
}

func TestCrashAtEveryStep(t *testing.T) {
	t.Parallel()
	for i, op := range operations() {
		t.Run(op.name, func(t *testing.T) {
			t.Parallel()
			// The reshapings take the same steps, so a short run deals those out among them.
			first, stride := 1, 1
			if reshaping := i - (len(operations()) - len(reshapings)); reshaping >= 0 && !long {
				first, stride = 1+reshaping, len(reshapings)
			}
			step := first
			for crashed := true; crashed; step += stride {
				crashed = check(t, uint64(i), crashAtStep(op, step, true)).judge.tally["crashes"] > 0
				if long {
					check(t, uint64(i), crashAtStep(op, step, false))
				}
			}
			// Even a swap declares a queue, begins, moves bindings, seals, ends and sweeps.
			const fewestSteps = 6
			t.Logf("about %d steps", step-stride)
			if step-stride <= fewestSteps {
				t.Error("the operation did not run")
			}
		})
	}
}
