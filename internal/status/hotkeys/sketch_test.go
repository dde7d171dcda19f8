package hotkeys

import (
	"strconv"
	"strings"
	"testing"
	"unsafe"
)

func TestFindsHeavyKeysInARepeatingPattern(t *testing.T) {
	const messages = 1_000_000
	s := New()
	for i := range uint64(messages) {
		switch {
		case i%4 == 0:
			s.Add(1, "first", 3)
		case i%16 == 1:
			s.Add(2, "second", 5)
		default:
			s.Add(i+10, "crowd", 0)
		}
	}
	keys, total := s.Top()
	if total != messages || len(keys) != 2 || keys[0].Key != "first" || keys[1].Key != "second" || keys[1].Shard != 5 {
		t.Fatalf("got %+v of %d", keys, total)
	}
	for i, want := range []uint64{messages / 4, messages / 16} {
		if got := keys[i].Count; got < want*8/10 || got > want*12/10 {
			t.Errorf("%s: counted %d of %d", keys[i].Key, got, want)
		}
	}
}

func TestLightTrafficIsExactAndFades(t *testing.T) {
	s := New()
	for range 100 {
		s.Add(1, "key", 0)
	}
	s.Decay()
	if keys, total := s.Top(); total != 50 || keys[0].Count != 50 {
		t.Fatalf("got %+v of %d", keys, total)
	}
	for range 6 {
		s.Decay()
	}
	if keys, total := s.Top(); total != 0 || len(keys) != 0 {
		t.Fatalf("got %+v of %d", keys, total)
	}
}

func TestKeysAreCutAndCopied(t *testing.T) {
	s, long := New(), strings.Repeat("k", 1000)
	s.Add(1, long, 0)
	if keys, _ := s.Top(); keys[0].Key != long[:maxKeyBytes] || unsafe.StringData(keys[0].Key) == unsafe.StringData(long) {
		t.Fatalf("kept %d bytes, or the caller's memory", len(keys[0].Key))
	}
}

func BenchmarkAdd(b *testing.B) {
	for _, distinct := range []uint64{16, 1 << 20} {
		b.Run(strconv.FormatUint(distinct, 10), func(b *testing.B) {
			s := New()
			for i := uint64(0); b.Loop(); i++ {
				s.Add(i&(distinct-1), "order-12345", 0)
			}
		})
	}
}
