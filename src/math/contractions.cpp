// einsum and the other contractions over labelled axes, as matrix products.
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <string>

#include "graph/views.hpp"
#include "math/checks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

/// A letter for each axis. The axes of an ellipsis, which no letter names, get 1, 2... from the
/// last.
using Labels = std::string;

struct Term {
  Expr array;
  Labels labels;

  std::int64_t length(char label) const { return array.shape()[labels.find(label)]; }
  Shape lengths(const Labels& chosen) const {
    Shape shape;
    for (const char label : chosen) shape.push_back(length(label));
    return shape;
  }
  /// With its axes in this order, and one of length 1 for each label that it lacks. A label that it
  /// has twice is a diagonal.
  Expr arranged(const Labels& order) const {
    Shape shape(order.size(), 1);
    AxisMap axes;
    for (const char label : labels) {
      axes.push_back({.step = 1, .axis = static_cast<int>(order.find(label))});
      shape[axes.back().axis] = length(label);
    }
    return Expr(view(array.node(), shape, std::move(axes)));
  }
};

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

/// The distinct labels that are among `others`, or else those that are not.
Labels filtered(const Labels& labels, const Labels& others, bool among) {
  Labels result;
  for (const char label : labels) {
    if (has(others, label) == among && !has(result, label)) result += label;
  }
  return result;
}

/// Takes diagonals, and sums over the labels that are not `needed`.
Term simplified(const Term& term, const Labels& needed) {
  const Labels distinct = filtered(term.labels, "", false);
  std::vector<int> summed;
  for (const char label : filtered(distinct, needed, false)) {
    summed.push_back(static_cast<int>(distinct.find(label)));
  }
  const Expr array = term.arranged(distinct);
  return {summed.empty() ? array : sum_in_type(array, summed), filtered(distinct, needed, true)};
}

/// The product of two terms, summed over the labels that are not `needed`.
Term contract(const Term& left, const Term& right, const Labels& needed) {
  const Term a = simplified(left, right.labels + needed);
  const Term b = simplified(right, left.labels + needed);
  const Labels shared = filtered(a.labels, b.labels, true);
  const Labels batch = filtered(shared, needed, true);
  const Labels inner = filtered(shared, needed, false);
  const Labels rows = filtered(a.labels, shared, false);
  const Labels columns = filtered(b.labels, shared, false);
  const Labels labels = batch + rows + columns;
  if (inner.empty()) return {a.arranged(labels) * b.arranged(labels), labels};

  const auto matrices = [&](const Term& term, const Labels& down, const Labels& across) {
    return reshape(term.arranged(batch + down + across),
                   with_matrix(term.lengths(batch), element_count(term.lengths(down)),
                               element_count(term.lengths(across))));
  };
  Shape shape = a.lengths(batch + rows);
  for (const char label : columns) shape.push_back(b.length(label));
  return {reshape(matmul(matrices(a, rows, inner), matrices(b, inner, columns)), shape), labels};
}

/// Replaces "..." by the labels of `dots` axes. `subscripts` is the whole formula, for errors.
Labels parse_labels(std::string_view subscripts, std::string_view text, int dots) {
  Labels labels;
  const std::size_t dots_at = text.find("...");
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (i == dots_at) {
      for (int label = dots; label > 0; --label) labels += static_cast<char>(label);
      i += 2;
    } else if ((text[i] >= 'a' && text[i] <= 'z') || (text[i] >= 'A' && text[i] <= 'Z')) {
      labels += text[i];
    } else if (text[i] != ' ') {
      fail("einsum: '{}' has something other than letters and one '...' in '{}'", subscripts, text);
    }
  }
  return labels;
}

std::vector<Term> parse_terms(std::string_view subscripts, const std::vector<Expr>& operands) {
  std::string_view rest = subscripts.substr(0, subscripts.find("->"));
  if (const auto count = std::ranges::count(rest, ',') + 1; count != std::ssize(operands)) {
    fail("einsum: '{}' names {} operands, but there are {}", subscripts, count, operands.size());
  }
  const DType dtype = common_type(operands);
  std::vector<Term> terms;
  for (const Expr& operand : operands) {
    const std::string_view text = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
    const int letters = static_cast<int>(parse_labels(subscripts, text, 0).size());
    Labels labels = parse_labels(subscripts, text, operand.ndim() - letters);
    if (std::ssize(labels) != operand.ndim()) {
      fail("einsum: '{}' in '{}' does not match the shape {}", text, subscripts, operand.shape());
    }
    require_fit("einsum", operand, dtype);
    terms.push_back({converted(operand, dtype), std::move(labels)});
  }
  return terms;
}

/// Gives each label one length in all terms, by dropping the axes of length 1 that broadcast.
void unify_lengths(std::string_view subscripts, std::vector<Term>& terms) {
  std::map<char, std::int64_t> lengths;
  for (const Term& term : terms) {
    for (int axis = 0; const char label : term.labels) {
      const std::int64_t length = term.array.shape()[axis++];
      std::int64_t& known = lengths.try_emplace(label, length).first->second;
      if (known == 1) known = length;
      if ((length != known && length != 1) || length != term.length(label)) {
        fail("einsum: in '{}', axis {} of the shape {} does not match another of length {}",
             subscripts, axis - 1, term.array.shape(),
             length != known ? known : term.length(label));
      }
    }
  }
  for (Term& term : terms) {
    Labels kept = term.labels;
    std::erase_if(kept, [&](char label) { return term.length(label) != lengths[label]; });
    term = {reshape(term.array, term.lengths(kept)), kept};
  }
}

Labels parse_output(std::string_view subscripts, const std::vector<Term>& terms) {
  Labels all;
  for (const Term& term : terms) all += term.labels;
  std::ranges::sort(all);
  int dots = 0;
  while (has(all, static_cast<char>(dots + 1))) ++dots;
  const Labels unnamed = parse_labels(subscripts, "...", dots);

  const std::size_t arrow = subscripts.find("->");
  if (arrow == std::string_view::npos) {
    Labels output = unnamed;
    for (const char label : filtered(all, unnamed, false)) {
      if (std::ranges::count(all, label) == 1) output += label;
    }
    return output;
  }
  Labels output = parse_labels(subscripts, subscripts.substr(arrow + 2), dots);
  if (output != filtered(output, all, true)) {
    fail("einsum: the output of '{}' has a letter twice, or one that no operand has", subscripts);
  }
  if (!filtered(unnamed, output, false).empty())
    fail("einsum: the output of '{}' lacks '...'", subscripts);
  return output;
}

}  // namespace

Expr tensordot(const Expr& a, const Expr& b, int axes) {
  if (axes < 0 || axes > std::min(a.ndim(), b.ndim())) {
    fail("tensordot: cannot contract {} axes of the shapes {} and {}", axes, a.shape(), b.shape());
  }
  std::vector<int> last(axes);
  std::vector<int> first(axes);
  std::iota(last.begin(), last.end(), -axes);
  std::iota(first.begin(), first.end(), 0);
  return tensordot(a, b, last, first);
}

Expr tensordot(const Expr& a, const Expr& b, const std::vector<int>& a_axes,
               const std::vector<int>& b_axes) {
  const std::vector<int> from = checked_axes("tensordot", a_axes, a.ndim());
  const std::vector<int> to = checked_axes("tensordot", b_axes, b.ndim());
  if (!std::ranges::equal(from, to, [&](int i, int j) { return a.shape()[i] == b.shape()[j]; })) {
    fail("tensordot: axes {} of {} do not match axes {} of {}", a_axes, a.shape(), b_axes,
         b.shape());
  }
  Labels left(a.ndim(), 0);
  Labels right(b.ndim(), 0);
  std::iota(left.begin(), left.end(), 'a');
  std::iota(right.begin(), right.end(), 'A');
  for (std::size_t i = 0; i < from.size(); ++i) right[to[i]] = left[from[i]];
  const Labels output = filtered(left, right, false) + filtered(right, left, false);
  return einsum(left + "," + right + "->" + output, {a, b});
}

Expr vecdot(const Expr& a, const Expr& b, int axis) {
  const Expr left = moveaxis(a, checked_axis("vecdot", axis, a.ndim()), -1);
  const Expr right = moveaxis(b, checked_axis("vecdot", axis, b.ndim()), -1);
  if (left.shape().back() != right.shape().back()) {
    fail("vecdot: the shapes {} and {} differ on axis {}", a.shape(), b.shape(), axis);
  }
  common_shape("vecdot", left.shape(), right.shape());
  return sum_in_type(left * right, -1);
}

Expr einsum(std::string_view subscripts, const std::vector<Expr>& operands) {
  std::vector<Term> terms = parse_terms(subscripts, operands);
  const Labels output = parse_output(subscripts, terms);
  unify_lengths(subscripts, terms);
  Term result = terms.front();
  for (auto next = terms.begin() + 1; next != terms.end(); ++next) {
    Labels needed = output;
    for (auto later = next + 1; later != terms.end(); ++later) needed += later->labels;
    result = contract(result, *next, needed);
  }
  return simplified(result, output).arranged(output);
}

}  // namespace warpfuse
