package consumerpool

// ranked is an element of a heap that knows its own position in it.
type ranked[T any] interface {
	before(other T) bool
	position() *int
}

// heap is a binary min-heap that can remove any element.
type heap[T ranked[T]] []T

func (h *heap[T]) push(item T) {
	*h = append(*h, item)
	h.settle(item, len(*h)-1)
}

func (h *heap[T]) remove(item T) {
	var none T
	at, end := *item.position(), len(*h)-1
	last := (*h)[end]
	(*h)[end] = none
	*h = (*h)[:end]
	if at < end {
		h.settle(last, at)
	}
}

// settle puts item in its place, starting from the hole at index at.
func (h heap[T]) settle(item T, at int) {
	moveFrom := func(from int) {
		h[at] = h[from]
		*h[at].position() = at
		at = from
	}
	for at > 0 && item.before(h[(at-1)/2]) {
		moveFrom((at - 1) / 2)
	}
	for child := 2*at + 1; child < len(h); child = 2*at + 1 {
		if child+1 < len(h) && h[child+1].before(h[child]) {
			child++
		}
		if !h[child].before(item) {
			break
		}
		moveFrom(child)
	}
	h[at] = item
	*item.position() = at
}
