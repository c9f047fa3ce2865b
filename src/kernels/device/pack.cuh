// A pack is a thread's unit of work: a few neighbouring elements, moved in one access.
#pragma once

#include "formats.cuh"

namespace wf {

/// Bit i says that element i exists.
using Mask = unsigned;
template <int Size>
constexpr Mask whole_pack = (1U << Size) - 1;
WF_DEVICE bool has_bit(Mask mask, int bit) { return (mask >> bit & 1U) != 0; }

/// The elements of a pack starting at `first` that fall in 0..length-1.
template <int Size, class Index>
WF_DEVICE Mask pack_within(Index first, Index length) {
  const Index room = length - first;
  const Mask below = room >= Size ? whole_pack<Size> : room > 0 ? (1U << room) - 1 : 0;
  return first < 0 ? below >> -first << -first : below;
}

/// Elements stay packed in whole registers until used, so nothing waits on a load too early.
template <class T, int Size>
struct alignas(sizeof(T) * Size < 16 ? sizeof(T) * Size : 16) Pack {
  static constexpr int bytes = sizeof(T) * Size;
  static constexpr int word_bytes = sizeof(T) == 8 ? 8 : bytes < 4 ? bytes : 4;
  static constexpr int per_word = word_bytes / sizeof(T);
  using Word = UnsignedOf<word_bytes>;

  Word words[bytes / word_bytes];

  WF_DEVICE Bits<T> bits(int element) const {
    return words[element / per_word] >> element % per_word * 8 * sizeof(T);
  }
  /// It only sets bits, and clears none.
  WF_DEVICE void set_bits(int element, Bits<T> bits) {
    words[element / per_word] |= static_cast<Word>(bits) << element % per_word * 8 * sizeof(T);
  }
  WF_DEVICE Value<T> operator[](int element) const { return Format<T>::decode(bits(element)); }
};

/// An unpacked value for each element.
template <class T, int Size>
struct PerElement {
  T values[Size];
  WF_DEVICE T& operator[](int element) { return values[element]; }
  WF_DEVICE T operator[](int element) const { return values[element]; }
};

template <class T>
using Words = PerElement<unsigned, sizeof(T) / 4>;

/// The shuffles, for anything that is made of whole words.
template <class T>
WF_DEVICE T shuffle_xor(const T& value, int distance) {
  auto words = bit_cast<Words<T>>(value);
  WF_UNROLL for (unsigned& word : words.values) word = shuffle_xor(word, distance);
  return bit_cast<T>(words);
}
template <class T>
WF_DEVICE T shuffle_up(const T& value, int distance) {
  auto words = bit_cast<Words<T>>(value);
  WF_UNROLL for (unsigned& word : words.values) word = shuffle_up(word, distance);
  return bit_cast<T>(words);
}

template <class T, int Size>
WF_DEVICE Pack<T, Size> pack(const PerElement<Value<T>, Size>& values) {
  Pack<T, Size> packed{};
  if constexpr (sizeof(T) == 2 && Size > 1) {
    WF_UNROLL for (int i = 0; i < Size; i += 2) {
      packed.words[i / 2] = Format<T>::encode_pair(values[i], values[i + 1]);
    }
  } else {
    WF_UNROLL for (int i = 0; i < Size; ++i) packed.set_bits(i, Format<T>::encode(values[i]));
  }
  return packed;
}

template <class T, int Size>
WF_DEVICE Pack<T, 2 * Size> interleave(const Pack<T, Size>& even, const Pack<T, Size>& odd) {
  Pack<T, 2 * Size> both{};
  WF_UNROLL for (int i = 0; i < 2 * Size; ++i)
      both.set_bits(i, (i % 2 == 0 ? even : odd).bits(i / 2));
  return both;
}

/// The first or the second eight of sixteen FP8 values, as 16-bit floats.
template <class To, class From>
WF_DEVICE Pack<To, 8> widen_half(const Pack<From, 16>& narrow, int half) {
  Pack<To, 8> wide;
  WF_UNROLL for (int i = 0; i < 4; ++i) {
    const unsigned short pair = narrow.words[2 * half + i / 2] >> i % 2 * 16;
    wide.words[i] = is_same<From, float8_e5m2> && is_same<To, float16>
                        ? (pair << 8 & 0xff00U) | (pair & 0xff00U) << 16  // their upper bytes
                        : widen_pair<To, From>(pair);
  }
  return wide;
}

// An access's `step` is the distance between its elements: an integer, or one of these.

/// Adjacent elements, whose alignment is tested as the kernel runs.
struct Adjacent {
  WF_DEVICE constexpr operator int() const { return 1; }
};
/// Adjacent elements that the planner has proved aligned.
struct Aligned : Adjacent {};

/// Adjacent elements that mostly start mid-vector, at some multiple of `Bytes`. Loads then take no
/// branch, so that those of several packs are in flight together.
template <int Bytes>
struct Unaligned : Adjacent {};

/// The even or the odd elements of aligned vectors, in a pack that is whole or else empty.
template <int Parity>
struct EveryOther {
  WF_DEVICE constexpr operator int() const { return 2; }
};

/// The same with any mask, from `Shift` elements past a vector's start. So the first or the last
/// may lie in a neighbour's vector, as where pooling windows overlap.
template <int Shift>
struct MaskedEveryOther : EveryOther<Shift> {};

/// Whether one vector access can move the pack.
template <class P, class Step>
WF_DEVICE bool is_vector(const void* address, Step) {
  if constexpr (!is_same<Step, Adjacent>) return is_same<Step, Aligned>;
  return reinterpret_cast<unsigned long long>(address) % alignof(P) == 0;
}

template <class T>
WF_DEVICE Bits<T> read_bits(const T* address) {
  return read(reinterpret_cast<const Bits<T>*>(address));
}
template <class T>
WF_DEVICE void write_bits(T* address, Bits<T> bits) {
  write(reinterpret_cast<Bits<T>*>(address), bits);
}

/// An element whose address may not be a multiple of its size. It moves byte by byte.
template <class T>
struct Misaligned {
  unsigned char bytes[sizeof(T)];
};
template <class T>
struct Format<Misaligned<T>> : Format<T> {};
template <class T>
WF_DEVICE Bits<T> read_bits(const Misaligned<T>* address) {
  return bit_cast<Bits<T>>(read(address));
}
template <class T>
WF_DEVICE void write_bits(Misaligned<T>* address, Bits<T> bits) {
  write(address, bit_cast<Misaligned<T>>(bits));
}

/// In every float format.
template <class T>
constexpr auto nan_bits = static_cast<Bits<T>>(~0ULL);

/// A missing element is zero, or else NaN.
template <bool OrNan = false, class T>
WF_DEVICE Value<T> load_one(const T* address, bool exists) {
  return Format<T>::decode(exists ? read_bits(address) : OrNan ? nan_bits<T> : 0);
}
template <class T>
WF_DEVICE void store_one(T* address, Value<T> value) {
  write_bits(address, Format<T>::encode(value));
}

template <class T, int Size>
WF_DEVICE Pack<T, Size> nan_unless(Mask mask, Pack<T, Size> packed) {
  if (mask == whole_pack<Size>) return packed;
  WF_UNROLL for (int i = 0; i < Size; ++i) packed.set_bits(i, has_bit(mask, i) ? 0 : nan_bits<T>);
  return packed;
}

/// Missing elements are zero, or else NaN.
template <int Size, bool OrNan = false, class T, class Step>
WF_DEVICE Pack<T, Size> load_pack(const T* address, Step step, Mask mask) {
  using P = Pack<T, Size>;
  if (mask == whole_pack<Size> && is_vector<P>(address, step)) {
    return read(reinterpret_cast<const P*>(address));
  }
  P packed = OrNan ? nan_unless(mask, P{}) : P{};
  if (mask == 0) return packed;
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    if (has_bit(mask, i)) packed.set_bits(i, read_bits(address + i * step));
  }
  return packed;
}

template <int Size, bool OrNan = false, class T, int Bytes>
WF_DEVICE Pack<T, Size> load_pack(const T* address, Unaligned<Bytes>, Mask mask) {
  constexpr int run = Bytes / sizeof(T);
  using Piece = Pack<T, run>;
  if (run > 1 && mask == whole_pack<Size>) {
    PerElement<Piece, Size / run> pieces;
    WF_UNROLL for (int i = 0; i < Size / run; ++i) {
      pieces[i] = read(reinterpret_cast<const Piece*>(address) + i);
    }
    return bit_cast<Pack<T, Size>>(pieces);
  }
  Pack<T, Size> packed{};
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    packed.set_bits(i, has_bit(mask, i) ? read_bits(address + i) : OrNan ? nan_bits<T> : 0);
  }
  return packed;
}

template <int Size, bool OrNan = false, class T, int Parity>
WF_DEVICE Pack<T, Size> load_pack(const T* address, EveryOther<Parity>, Mask mask) {
  Pack<T, Size> packed{};
  if (mask == 0) return packed;
  const auto both = read(reinterpret_cast<const Pack<T, 2 * Size>*>(address - Parity));
  WF_UNROLL for (int i = 0; i < Size; ++i) packed.set_bits(i, both.bits(2 * i + Parity));
  return packed;
}

template <int Size, bool OrNan = false, class T, int Shift>
WF_DEVICE Pack<T, Size> load_pack(const T* address, MaskedEveryOther<Shift>, Mask mask) {
  constexpr int run = alignof(Pack<T, 2 * Size>) / sizeof(T);
  using Piece = Pack<T, run>;
  PerElement<Piece, 2 * Size / run> pieces{};
  WF_UNROLL for (int i = 0; i < 2 * Size / run; ++i) {
    const Mask held = pack_within<Size>((Shift >> 1) - i * run / 2, run / 2);
    if ((mask & held) != 0) pieces[i] = read(reinterpret_cast<const Piece*>(address - Shift) + i);
  }
  Pack<T, Size> packed{};
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    const int at = 2 * i + Shift;
    packed.set_bits(i, !has_bit(mask, i)          ? (OrNan ? nan_bits<T> : 0)
                       : at >= 0 && at < 2 * Size ? pieces[at / run].bits(at % run)
                                                  : read_bits(address + 2 * i));
  }
  return packed;
}

template <int Size, class T, class Step>
WF_DEVICE void store_pack(T* address, Step step, Mask mask, const Pack<T, Size>& packed) {
  using P = Pack<T, Size>;
  if (mask == whole_pack<Size> && is_vector<P>(address, step)) {
    write(reinterpret_cast<P*>(address), packed);
    return;
  }
  if (mask == 0) return;
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    if (has_bit(mask, i)) write_bits(address + i * step, packed.bits(i));
  }
}

/// Moves a pack to shared memory; it is there after wait_for_copies().
template <int Size, class T, class Step>
WF_DEVICE void fetch_pack(Pack<T, Size>* to, const T* address, Step step, Mask mask) {
  using P = Pack<T, Size>;
  if constexpr (sizeof(P) >= 4 && sizeof(P) <= 16) {
    if (mask == whole_pack<Size> && is_vector<P>(address, step)) {
      copy_async<sizeof(P)>(to, address);
      return;
    }
  }
  write(to, load_pack<Size>(address, step, mask));
}

}  // namespace wf
