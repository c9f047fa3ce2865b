// A reduction is a small state: its default value is the identity, `merge` combines two, and
// `finish` gives the result. Merging is commutative to the bit, so threads that merge the same
// states in mirrored orders agree.
#pragma once

#include "math.cuh"
#include "pack.cuh"

namespace wf {

/// The value of T that no other is below, or above.
template <class T, bool Top>
WF_DEVICE T extreme() {
  if constexpr (static_cast<T>(2) == static_cast<T>(1)) {
    return Top;
  } else if constexpr (static_cast<T>(0.5) != 0) {
    return static_cast<T>(bit_cast<float>(Top ? 0x7f800000U : 0xff800000U));
  } else if constexpr (static_cast<T>(-1) > 0) {
    return static_cast<T>(Top ? -1 : 0);
  } else {
    constexpr auto sign = Bits<T>{1} << (8 * sizeof(T) - 1);
    return static_cast<T>(Top ? sign - 1 : sign);
  }
}

template <class T>
struct Sum {
  T value = 0;
  WF_DEVICE void merge(Sum other) { value = add(value, other.value); }
  WF_DEVICE T finish() const { return value; }
};

template <class T>
struct Prod {
  T value = 1;
  WF_DEVICE void merge(Prod other) { value = multiply(value, other.value); }
  WF_DEVICE T finish() const { return value; }
};

template <class T, bool Largest>
struct Extremum {
  T value = extreme<T, !Largest>();
  WF_DEVICE void merge(Extremum other) {
    value = Largest ? maximum(value, other.value) : minimum(value, other.value);
  }
  WF_DEVICE T finish() const { return value; }
};

/// A NaN beats every number, and the earlier position wins a tie.
template <class T, class Position, bool Largest>
struct ArgExtremum {
  T value = extreme<T, !Largest>();
  Position position = extreme<Position, true>();

  WF_DEVICE void merge(ArgExtremum other) {
    // No short circuits, which would become branches.
    const bool earlier = other.position < position;
    const bool mine_is_number = value == value;
    const bool better = (Largest ? other.value > value : other.value < value) |
                        ((other.value != other.value) & mine_is_number);
    const bool ties = (other.value == value) | ((other.value != other.value) & !mine_is_number);
    const bool wins = better | (ties & earlier);
    value = wins ? other.value : value;
    position = wins ? other.position : position;
  }
  WF_DEVICE Position finish() const { return position; }
};

/// sum(exp(x - max(x))) in one pass: the sum so far is rescaled whenever the maximum grows.
template <class T, bool Fast>
struct SumExp {
  // The lowest finite value rather than -inf, so that a run of -inf never computes inf - inf.
  T peak = sizeof(T) == 4 ? -0x1.fffffep127F : -0x1.fffffffffffffp1023;
  T sum = 0;

  /// Flushing a subnormal term cannot show in a sum of at least 1.
  static WF_DEVICE T weight(T gap) {
    if constexpr (Fast) return fast_exp2(gap * 1.44269504F);
    return exp(gap);
  }
  WF_DEVICE void merge(SumExp other) {
    const bool higher = other.peak > peak;
    sum = fma(higher ? sum : other.sum, weight(-fabs(peak - other.peak)), higher ? other.sum : sum);
    peak = maximum(peak, other.peak);
  }
  /// An infinite maximum gives NaN, as the formula does.
  WF_DEVICE T finish() const { return sum + (largest() - largest()); }
  WF_DEVICE T largest() const { return sum == 0 ? extreme<T, false>() : peak; }
};

/// sum(square(x - mean(x))) in one pass, by Welford's update and Chan's merge.
template <class T>
struct Welford {
  T mean = 0;
  T count = 0;
  T squares = 0;

  static WF_DEVICE T reciprocal(T count) {
    if constexpr (sizeof(T) == 4) return fast_reciprocal(count);
    return 1 / count;
  }
  /// The larger part's mean is the one that moves, so an empty part changes nothing.
  WF_DEVICE void merge(Welford other) {
    const bool larger = (count > other.count) | ((count == other.count) & (mean > other.mean));
    const Welford big = larger ? *this : other, small = larger ? other : *this;
    const T gap = small.mean - big.mean;
    count += other.count;
    const T step = gap * (small.count * reciprocal(maximum<T>(count, 1)));
    mean = big.mean + step;
    squares = fma(step * gap, big.count, squares + other.squares);
  }
  WF_DEVICE T finish() const { return squares; }
};

/// Elements past an edge are left out here, after the user's code has run on them.
template <class State, int Size>
WF_DEVICE void accumulate_some(State& total, const State (&terms)[Size], Mask mask) {
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    if (has_bit(mask, i)) total.merge(terms[i]);
  }
}

/// Adds a pack that lies along a row to the row's total.
template <class State, int Size>
WF_DEVICE void accumulate(State& total, State (&terms)[Size], Mask mask) {
  if (mask != whole_pack<Size>) return accumulate_some(total, terms, mask);
  WF_UNROLL for (int half = Size / 2; half > 0; half /= 2) {
    WF_UNROLL for (int i = 0; i < half; ++i) terms[i].merge(terms[i + half]);
  }
  total.merge(terms[0]);
}

/// Rescales once for the pack, not once for each element.
template <class T, bool Fast, int Size>
WF_DEVICE void accumulate(SumExp<T, Fast>& total, SumExp<T, Fast> (&terms)[Size], Mask mask) {
  if (mask != whole_pack<Size>) return accumulate_some(total, terms, mask);
  T top = total.peak;
  WF_UNROLL for (int i = 0; i < Size; ++i) top = maximum(top, terms[i].peak);
  T sum = total.weight(terms[0].peak - top);
  WF_UNROLL for (int i = 1; i < Size; ++i) sum += total.weight(terms[i].peak - top);
  total = {top, fma(total.sum, total.weight(total.peak - top), sum)};
}

/// Takes two passes over the pack, and merges once.
template <class T, int Size>
WF_DEVICE void accumulate(Welford<T>& total, Welford<T> (&terms)[Size], Mask mask) {
  if (mask != whole_pack<Size>) return accumulate_some(total, terms, mask);
  Welford<T> own{0, Size};
  WF_UNROLL for (int i = 0; i < Size; ++i) own.mean = fma(terms[i].mean, T{1} / Size, own.mean);
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    own.squares = fma(terms[i].mean - own.mean, terms[i].mean - own.mean, own.squares);
  }
  total.merge(own);
}

/// Finds the pack's extremum first and its element after, which halves the comparisons.
template <class T, class Position, bool Largest, int Size>
WF_DEVICE void accumulate(ArgExtremum<T, Position, Largest>& total,
                          ArgExtremum<T, Position, Largest> (&terms)[Size], Mask mask) {
  if (mask != whole_pack<Size>) return accumulate_some(total, terms, mask);
  Extremum<T, Largest> best{terms[0].value};
  WF_UNROLL for (int i = 1; i < Size; ++i) best.merge({terms[i].value});
  Position position = terms[Size - 1].position;
  WF_UNROLL for (int i = Size - 2; i >= 0; --i) {
    const T value = terms[i].value;
    if (value == best.value || value != value) position = terms[i].position;
  }
  total.merge({best.value, position});
}

template <class State, int Size>
WF_DEVICE void merge_each(State (&totals)[Size], const State (&others)[Size]) {
  WF_UNROLL for (int i = 0; i < Size; ++i) totals[i].merge(others[i]);
}

/// Adds a pack that lies across rows, each element to its own total.
template <class State, int Size>
WF_DEVICE void accumulate(State (&totals)[Size], const State (&terms)[Size], Mask) {
  merge_each(totals, terms);
}

/// Side-by-side rows have one count, and so share its reciprocal.
template <class T, int Size>
WF_DEVICE void accumulate(Welford<T> (&totals)[Size], const Welford<T> (&terms)[Size], Mask) {
  const T count = totals[0].count + 1;
  const T share = Welford<T>::reciprocal(count);
  const T weight = share * totals[0].count;
  WF_UNROLL for (int i = 0; i < Size; ++i) {
    const T gap = terms[i].mean - totals[i].mean;
    totals[i] = {fma(gap, share, totals[i].mean), count, fma(gap * weight, gap, totals[i].squares)};
  }
}

/// A base for the states of several reductions, which travel together as 32-bit words.
struct alignas(4) WholeWords {};

/// Merges the totals of two lanes `distance` apart. Both get the result.
template <class Totals>
WF_DEVICE void merge_lanes(Totals& totals, int distance) {
  totals.merge(shuffle_xor(totals, distance));
}

/// Merges the totals of the lanes `first`, 2 `first`, ... apart, up to `end`. All get the result.
template <class Totals>
WF_DEVICE void merge_lanes(Totals& totals, int first, int end) {
  WF_NO_UNROLL for (int distance = first; distance < end; distance *= 2) {
    merge_lanes(totals, distance);
  }
}

/// Writes totals to the same place in the cluster's block `rank`, and counts them on its barrier.
template <class Totals>
WF_DEVICE void send(Totals* to, const Totals& totals, Barrier* arrived, int rank) {
  const auto words = bit_cast<Words<Totals>>(totals);
  WF_UNROLL for (int i = 0; i < sizeof(Totals) / 4; ++i) {
    send_word(reinterpret_cast<unsigned*>(to) + i, words[i], arrived, rank);
  }
}

}  // namespace wf
