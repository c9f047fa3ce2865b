#include "gradient/chain.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "gradient/reverse.hpp"
#include "gradient/softmax_statistics.hpp"
#include "graph/frames.hpp"
#include "graph/views.hpp"
#include "math/internal_math.hpp"
#include "math/products.hpp"
#include "math/promotion.hpp"
#include "math/weightings.hpp"
#include "support.hpp"
#include "warpfuse/nn.hpp"

namespace warpfuse {
namespace {

/// What the digits are of: the first product is [matrices, rows, keys], with a sum along `inner`.
namespace along {
enum : std::uint8_t { matrices, rows, keys, inner, values, keys_and_sink };
}

constexpr std::size_t max_middle_nodes = 256;

/// Thrown where the graph turns out to be no chain.
struct NoChain : std::exception {};
void need(bool condition) {
  if (!condition) throw NoChain{};
}
template <class T>
T needed(std::optional<T> found) {
  need(found.has_value());
  return *std::move(found);
}
Expr as_array(const Framed& array, const Frame& frame) {
  const NodePtr node = arranged(array, frame);
  need(node != nullptr);
  return Expr(node);
}

bool is_plain_product(const Node& node) {
  return node.is<kind::Matmul>() && node.operands.size() == 2 &&
         node.operands[0]->dtype == node.dtype && node.operands[1]->dtype == node.dtype;
}
/// An alias is a variable of some gradient, and must stay in the graph.
bool may_lie_between(const Node& node) {
  return node.is<kind::Map, kind::View, kind::Reshape, kind::Reduce, kind::Concat>() &&
         !is_map(node, Op::alias);
}

Frame turned(Frame frame, bool turns) {
  if (turns) std::swap(frame.end()[-2], frame.back());
  return frame;
}

/// As a value that is the same along each row has it.
Frame without_keys(Frame frame) {
  for (Digits& axis : frame) {
    for (AxisDigit& digit : axis) {
      if (digit.of != along::matrices && digit.of != along::rows) digit.of = AxisDigit::repeats;
    }
    axis = merged(axis);
  }
  return frame;
}

bool overlap(const AxisDigit& a, const AxisDigit& b) {
  return a.of == b.of && a.stride < b.end() && b.stride < a.end();
}

/// What the weights come from: the nodes of their size, up to the nearest products.
struct Sources {
  Nodes products;
  bool reads_others = false;  // of that size
  bool draws = false;         // a random number for each

  explicit Sources(const NodePtr& weights) {
    const auto is_large = [&](const Node& node) { return node.size() >= weights->size(); };
    std::size_t seen = 0;
    const auto is_end = [&](const Node& node) {
      return !is_large(node) || !may_lie_between(node) || ++seen > max_middle_nodes;
    };
    for (const NodePtr& node : topological_order({weights}, is_end)) {
      draws |= is_large(*node) && is_map(*node, Op::random_bits);
      if (is_plain_product(*node) && node->size() == weights->size()) {
        products.push_back(node);
      } else if (is_large(*node) && !may_lie_between(*node)) {
        reads_others |= !node->is<kind::Constant, kind::Iota>();
      }
    }
  }
};

class ChainReader {
 public:
  /// The weights are operand `side` of the second product. The keys lie `down` the first, or else
  /// across it.
  ChainReader(NodePtr first, NodePtr second, int side, bool down, const Users& users)
      : first_(std::move(first)),
        second_(std::move(second)),
        side_(side),
        down_(down),
        users_(users) {}

  Chain read() {
    const NodePtr& weights = second_->operands[side_];
    follow_first();
    const Frame frame = turned(frame_of(weights), side_ == 1);
    need(frame.back() == Digits{keys_} && !has_digit_of(frame, AxisDigit::repeats));
    find_operands(frame);
    division_ = find_late_division();
    choose_axes();

    NodePtr formula = formula_of(weights);
    if (division_) {
      Nodes operands = division_->operands;
      for (NodePtr& x : operands) x = after_.contains(x.get()) ? formula : formula_of(x);
      formula = formulas_.make(division_->kind, float32, operands);
    }
    Weighting weighting = needed(weighting_of(formula, formulas_, shape_of(space_)));
    need(weighting.has_sink == sink_.has_value() && (weighting.softmax || !division_));
    const NodePtr wanted = weights_read_elsewhere(weighting.softmax);

    Chain chain{first_.get(), second_.get(), attention_node(weighting)};
    Expr out(chain.attention);
    if (sink_) {
      const Expr lse(result_of(chain.attention, 1, float32, shape_of(per_query())));
      out = out * expand_dims(nn::sigmoid(lse - widened(as_array(*sink_, per_query()))), -1);
    }
    // The kernel's result has that type already.
    const Nodes& readers = users_.at(result_.node.get());
    if (readers.size() == 1 && readers[0] && is_conversion(*readers[0]) &&
        readers[0]->dtype == second_->dtype) {
      result_.node = readers[0];
    }
    const Frame results{space_[0], space_[1], space_[2], merged({values_})};
    chain.result = {result_.node.get(), like(result_, {out.node(), results})};
    if (wanted && !sink_) {
      chain.weights = {wanted.get(), like({wanted, frames_.at(wanted.get())},
                                          {stored_weights(chain.attention).node(), space_})};
    }
    return chain;
  }

 private:
  static NodePtr like(const Framed& old, const Framed& array) {
    return converted(as_array(array, old.frame), old.node->dtype).node();
  }
  Frame per_query() const { return {space_.begin(), space_.end() - 1}; }

  // ---- The axes of every node between the products

  /// Finds what comes of the first product, the nearest first, and gives that product its frame.
  void follow_first() {
    const Shape& shape = first_->shape;
    keys_ = {along::keys, 1, shape.end()[down_ ? -2 : -1]};
    rows_ = {along::rows, 1, shape.end()[down_ ? -1 : -2]};
    Frame frame(shape.size());
    for (std::size_t axis = shape.size() - 2; axis-- > 0; matrices_.length *= shape[axis]) {
      frame[axis] = merged({{along::matrices, matrices_.length, shape[axis]}});
    }
    frame.end()[-2] = merged({rows_}), frame.back() = merged({keys_});
    frames_[first_.get()] = turned(frame, down_);

    Nodes reached{first_};
    for (std::size_t i = 0; i < std::min(reached.size(), max_middle_nodes); ++i) {
      if (!between_.insert(reached[i].get()).second) continue;
      for (const NodePtr& user : users_.at(reached[i].get())) {
        if (user && may_lie_between(*user)) reached.push_back(user);
      }
    }
  }

  bool is_between(const NodePtr& node) const { return between_.contains(node.get()); }

  const Frame& frame_of(const NodePtr& node) {
    if (const auto known = frames_.find(node.get()); known != frames_.end()) return known->second;
    need(is_between(node) && node->dtype != float64);
    Frame frame = node->is<kind::Map>()      ? frame_of_map(*node)
                  : node->is<kind::Reduce>() ? frame_of_reduce(*node)
                  : node->is<kind::Concat>() ? frame_with_sink(*node)
                                             : frame_of_view(*node);
    return frames_[node.get()] = std::move(frame);
  }

  Frame frame_of_map(const Node& map) {
    Frame frame;
    for (const NodePtr& operand : map.operands) {
      if (!is_between(operand)) continue;
      const Frame& its = frame_of(operand);
      if (frame.empty() || frame == without_keys(its)) frame = its;
      need(its == frame || its == without_keys(frame));
    }
    for (const NodePtr& operand : map.operands) {
      if (!is_between(operand)) beside_.push_back(unarranged({operand, frame}).frame);
    }
    return frame;
  }

  Frame frame_of_reduce(const Node& reduce) {
    Frame frame = frame_of(reduce.operands[0]), reduced;
    for (std::size_t axis = 0; axis < frame.size(); ++axis) {
      if (reduce.shape[axis] == 1) reduced.push_back(std::exchange(frame[axis], {}));
    }
    need(flattened(reduced) == Digits{sink_ ? with_sink() : keys_});
    return frame;
  }

  AxisDigit with_sink() const { return {along::keys_and_sink, 1, keys_.length + 1}; }

  Frame frame_with_sink(const Node& join) {
    need(join.operands.size() == 2 && is_between(join.operands[0]) != is_between(join.operands[1]));
    first_key_ = is_between(join.operands[0]) ? 0 : 1;
    Frame frame = frame_of(join.operands[first_key_]);
    Digits& axis = frame[join.as<kind::Concat>()->axis];
    need(!sink_ && std::exchange(axis, {}) == Digits{keys_} &&
         join.operands[1 - first_key_]->shape == shape_of(frame));
    sink_ = unarranged({join.operands[1 - first_key_], frame});
    axis = {with_sink()};
    return frame;
  }

  Frame frame_of_view(const Node& node) {
    Frame frame = frame_of(node.operands[0]);
    const auto axis = std::ranges::find(frame, Digits{with_sink()}) - frame.begin();
    if (axis == std::ssize(frame) || !node.is<kind::View>())
      return needed(frame_after(node, frame));
    AxisMap axes = node.as<kind::View>()->axes;
    AxisSource& from = axes[axis];
    if (from.step != 1 || node.shape[from.axis] != keys_.length)
      return needed(frame_after(node, frame));
    // It leaves out the sink, and may do more.
    need(std::exchange(from.start, 0) == first_key_);
    frame[axis] = {keys_};
    const NodePtr scores = constant(0.0, float32, shape_of(frame));
    return needed(frame_after({kind::View{axes}, node.dtype, node.shape, {scores}}, frame));
  }

  // ---- Queries, keys and values

  /// Before it was widened or scaled, since that can wait for the product.
  Framed bare(Framed array) {
    while (true) {
      array = unarranged(array);
      const Node& node = *array.node;
      const bool multiplies = is_map(node, Op::multiply);
      if (is_conversion(node) && node.dtype == float32 && is_half(node.operands[0]->dtype)) {
        array.node = NodePtr(node.operands[0]);
        continue;
      }
      if (!multiplies && !is_map(node, Op::divide)) return array;
      const auto source = [&](int i) { return unarranged({node.operands[i], array.frame}); };
      const int by = multiplies && source(0).node->size() == 1 ? 0 : 1;
      if (source(by).node->size() != 1) return array;
      scales_.emplace_back(node.as<kind::Map>()->op, source(by));
      array.node = NodePtr(node.operands[1 - by]);
    }
  }

  /// `weights` is their frame in the second product, with the keys last.
  void find_operands(const Frame& weights) {
    inner_ = {along::inner, 1, first_->operands[0]->shape.back()};
    values_ = {along::values, 1, second_->shape.end()[side_ == 1 ? -2 : -1]};
    const auto with = [](Frame frame, int axis, const AxisDigit& digit) {
      frame.end()[axis] = merged({digit});
      return frame;
    };
    const Frame& scores = frames_.at(first_.get());
    q_ = bare({first_->operands[0], with(scores, -1, inner_)});
    k_ = bare({first_->operands[1], with(scores, -2, inner_)});
    if (down_) std::swap(q_, k_);
    const Frame results = with(weights, -1, values_);
    v_ = unarranged({second_->operands[1 - side_], turned(with(results, -2, keys_), side_ == 1)});
    need(q_.node->dtype == second_->dtype && k_.node->dtype == second_->dtype &&
         !is_between(second_->operands[1 - side_]) && !has_digit_of(v_.frame, along::rows));
    result_ = {second_, turned(results, side_ == 1)};
  }

  /// As in `exp(s) @ v / sum(exp(s))`. It becomes the result. Null if there is none.
  NodePtr find_late_division() {
    for (Framed at = result_; users_.at(at.node.get()).size() == 1;) {
      after_.insert(at.node.get());
      const NodePtr& next = users_.at(at.node.get())[0];
      if (!next || next->size() != at.node->size() || !is_float(next->dtype)) break;
      if (is_map(*next, Op::divide) || is_map(*next, Op::multiply)) {
        const NodePtr& total = next->operands[next->operands[0] == at.node ? 1 : 0];
        if (!is_between(total) || frame_of(total) != without_keys(at.frame)) break;
        result_ = {next, at.frame};
        return next;
      }
      const bool converts = is_conversion(*next) && itemsize(next->dtype) > 1;
      const auto frame = converts ? at.frame : frame_after(*next, at.frame);
      if (!frame) break;
      at = {next, *frame};
    }
    return nullptr;
  }

  /// Rows that lie apart, or that a mask treats alike, are heads that share their keys. So are
  /// matrices for which the keys and the values were repeated.
  void choose_axes() {
    Digits cuts = flattened(q_.frame);
    std::erase_if(cuts, [](const AxisDigit& digit) { return digit.of != along::rows; });
    for (const Frame& frame : beside_) {
      if (!has_digit_of(frame, along::keys)) continue;
      for (const AxisDigit& digit : flattened(frame)) cuts.push_back(digit);
    }
    Digits of_keys;
    for (const Frame& frame : {k_.frame, v_.frame}) {
      for (const Digits& axis : frame) of_keys.insert(of_keys.end(), axis.begin(), axis.end());
    }
    cuts.insert(cuts.end(), of_keys.begin(), of_keys.end());

    Digits own, shared;
    for (const AxisDigit& digit : needed(split_like(merged({matrices_}), cuts))) {
      (std::ranges::any_of(of_keys, std::bind_front(overlap, digit)) ? own : shared)
          .push_back(digit);
    }
    if (!own.empty()) key_heads_ = {own.back()}, own.pop_back();
    Digits rows = needed(split_like(merged({rows_}), cuts)), queries;
    if (!rows.empty()) queries = {std::ranges::max(rows, {}, &AxisDigit::length)};
    if (!rows.empty()) std::erase(rows, queries[0]);
    space_ = {merged(own), flattened({key_heads_, shared, rows}), queries, {keys_}};
  }

  // ---- The formula for one weight

  Expr coordinate(const Digits& axis) const {
    Digits all;
    for (const Digits& own : space_) all.insert(all.end(), own.begin(), own.end());
    std::optional<Expr> total;
    for (const AxisDigit& part : needed(split_like(axis, all))) {
      const Expr value = digit_value(part);
      total = total ? *total * part.length + value : value;
    }
    return total.value_or(Expr(constant(std::int64_t{0}, int64)));
  }

  Expr digit_value(const AxisDigit& part) const {
    for (int axis = 0; axis < std::ssize(space_); ++axis) {
      const std::int64_t length = shape_of(space_)[axis];
      for (std::int64_t below = length; const AxisDigit& digit : space_[axis]) {
        below /= digit.length;
        if (!overlap(part, digit)) continue;
        need(part.stride % digit.stride == 0 && digit.end() % part.end() == 0);
        below *= part.stride / digit.stride;
        Expr value(make_node(kind::Parameter{parameter::batch + axis}, int64, {}));
        if (below > 1) value = floor_divide(value, below);
        return below * part.length < length ? value % part.length : value;
      }
    }
    throw NoChain{};
  }

  NodePtr as_wide(const NodePtr& x) {
    if (!is_float(x->dtype) || x->dtype == float32) return x;
    return formulas_.make(kind::Map{Op::convert}, float32, {x});
  }

  NodePtr rounded(const NodePtr& x, DType dtype) {
    return as_wide(formulas_.make(kind::Map{Op::cast}, dtype, {x}));
  }

  /// All floats are float32. Only a cast to a narrower type rounds, and so does a comparison, which
  /// may be with a stored copy of the same score.
  NodePtr scalar_map(const Node& map, Nodes operands) {
    const Op op = map.as<kind::Map>()->op;
    for (std::size_t i = 0; gives_bool(info(op).rule) && i < operands.size(); ++i) {
      const Node& x = *map.operands[i];
      const DType narrow = is_map(x, Op::cast) ? x.operands[0]->dtype : x.dtype;
      if (is_narrow_float(narrow)) operands[i] = rounded(operands[i], narrow);
    }
    const DType wide = is_float(map.dtype) ? float32 : map.dtype;
    if (op == Op::cast && is_narrow_float(map.dtype)) return rounded(operands[0], map.dtype);
    if ((is_conversion(map) || op == Op::copy) && operands[0]->dtype == wide) return operands[0];
    return formulas_.make(kind::Map{op}, wide, operands);
  }

  /// Of an array that meets the scores. Its math is repeated where it would else take room for
  /// every query and key, and the rest is looked up.
  NodePtr element(const Framed& given) {
    const auto [node, frame] = unarranged(given);
    if (node->is<kind::Constant>()) {
      const Number& value = node->as<kind::Constant>()->value;
      return formulas_.make(kind::Constant{value}, is_float(node->dtype) ? float32 : node->dtype);
    }
    for (const auto& [known, formula] : elements_) {
      if (known.node == node && known.frame == frame) return formula;
    }
    const auto is_wide = [](const NodePtr& x) { return x->dtype == float64; };
    const auto has_floats = [](const NodePtr& x) { return is_float(x->dtype); };
    const bool repeats = node->is<kind::Map>() && !is_mark(*node) && ++repeated_ < 64 &&
                         has_digit_of(frame, along::keys) && has_digit_of(frame, along::rows) &&
                         !is_wide(node) && std::ranges::none_of(node->operands, is_wide) &&
                         (has_floats(node) || std::ranges::none_of(node->operands, has_floats));
    AttentionRules rule;
    if (repeats) {
      Nodes operands = node->operands;
      for (NodePtr& operand : operands) operand = element({operand, frame});
      rule.score = scalar_map(*node, operands);
    } else {
      std::vector<Expr> at;
      for (const Digits& axis : frame) at.push_back(coordinate(axis));
      rule.score = element_of(Expr(node), at).node();
      capture(rule, operands_);
    }
    return elements_.emplace_back(Framed{node, frame}, as_wide(rule.score)).second;
  }

  NodePtr formula_of(const NodePtr& node) {
    if (const auto known = formula_.find(node.get()); known != formula_.end()) return known->second;
    NodePtr formula;
    if (node == first_) {
      formula = formulas_.make(kind::Parameter{parameter::score}, float32);
      for (const auto& [op, by] : scales_) formula = formulas_.map(op, {formula, element(by)});
    } else if (node->is<kind::Map>()) {
      Nodes operands = node->operands;
      for (NodePtr& x : operands)
        x = is_between(x) ? formula_of(x) : element({x, frames_.at(node.get())});
      formula = scalar_map(*node, operands);
    } else {
      formula = formula_of(node->operands[node->is<kind::Concat>() ? first_key_ : 0]);
      if (node->is<kind::Reduce, kind::Concat>())
        formula = formulas_.make(node->kind, formula->dtype, {formula});
    }
    followed_.push_back(node);
    return formula_[node.get()] = formula;
  }

  // ---- The new nodes

  /// The node of the softmax, if anything outside the chain needs it. Nothing may need an earlier
  /// one: it would have to be stored, and would be rounded otherwise than in the kernel.
  NodePtr weights_read_elsewhere(const NodePtr& softmax) const {
    NodePtr weights;
    NodeSet from_weights;
    bool is_wanted = false;
    const auto is_inside = [&](const NodePtr& user) {
      return user && (formula_.contains(user.get()) || user == second_ || user == division_);
    };
    const auto is_later = [&](const NodePtr& node) { return from_weights.contains(node.get()); };
    for (const NodePtr& node : followed_) {
      if (!weights && formula_.at(node.get()) == softmax) weights = node;
      if (node == weights || std::ranges::any_of(node->operands, is_later))
        from_weights.insert(node.get());
      if (std::ranges::all_of(users_.at(node.get()), is_inside)) continue;
      need(is_later(node));
      is_wanted = true;
    }
    if (!is_wanted) return nullptr;
    // They are about to depend on all that attention reads.
    Nodes inputs(operands_.begin() + 3, operands_.end());
    inputs.push_back(v_.node);
    need(std::ranges::count(topological_order(inputs), weights) == 0);
    return weights;
  }

  NodePtr attention_node(Weighting& weighting) {
    AttentionRules& rules = weighting.rules;
    const Shape space = shape_of(space_);
    operands_[0] = as_array(q_, {space_[0], space_[1], space_[2], merged({inner_})}).node();
    operands_[1] = as_array(k_, {space_[0], key_heads_, {keys_}, merged({inner_})}).node();
    operands_[2] = as_array(v_, {space_[0], key_heads_, {keys_}, merged({values_})}).node();
    // Tiles of very low scores are skipped, but for the rows that have no others.
    if (weighting.high_enough) {
      const Expr high(weighting.high_enough);
      const Expr has_some =
          any(apply_rule(high.node(), every_position(space), std::span(operands_).subspan(3)), -1);
      const Expr lacks_any(
          element({(~has_some).node(), with_units(per_query(), has_some.shape())}));
      const Expr shown = high | (rules.mask ? Expr(rules.mask) & lacks_any : lacks_any);
      rules.mask = shown.node();
    }
    need(std::ranges::all_of(std::array{rules.mask, rules.score, rules.weight}, fits_kernel) &&
         std::max(space[0] * space[1] * space[2], space[3]) < max_kernel_rows);
    return make_node(kind::Attention{std::make_shared<AttentionRules>(rules)}, second_->dtype,
                     {space[0], space[1], space[2], values_.length}, operands_);
  }

  static Frame with_units(Frame frame, const Shape& shape) {
    for (std::size_t axis = 0; axis < frame.size(); ++axis) {
      if (shape[axis] == 1) frame[axis] = {};
    }
    return frame;
  }

  /// With the rows' statistics known, they are the epilogue of a product. That is in float32, so
  /// its scores are the kernel's.
  Expr stored_weights(const NodePtr& attention) const {
    const AttentionRules& rules = *attention->as<kind::Attention>()->rules;
    const Expr q(operands_[0]), k(operands_[1]);
    const Expr grouped = reshape(q, with_matrix(batch_of(k), -1, inner_.length));
    const Expr products =
        reshape(Product{{}, float32, {grouped}, {k.mT()}}.result(), shape_of(space_));
    RuleArguments at = every_position(products.shape());
    at[parameter::score] = products.node();
    const auto applied = [&](const NodePtr& rule, const Expr& otherwise) {
      return rule ? apply_rule(rule, at, std::span(operands_).subspan(3)) : otherwise;
    };
    const auto softmax =
        SoftmaxStatistics::unstacked(expand_dims(stacked_statistics(attention), -1));
    const Expr scores = where(applied(rules.mask, true), applied(rules.score, products), -INFINITY);
    const Expr weights = exp(minimum(softmax.log_weight(scores, rules.scale), 0));
    return broadcast_to(where(softmax.blind(), NAN, weights), products.shape());
  }

  NodePtr first_, second_, division_;
  int side_;
  bool down_;
  const Users& users_;

  AxisDigit matrices_{along::matrices}, rows_, keys_, inner_, values_;
  NodeSet between_;  // all that comes of the first product
  std::unordered_map<const Node*, Frame> frames_;
  std::vector<Frame> beside_;  // of the other arrays that those nodes read
  std::optional<Framed> sink_;
  int first_key_ = 0;  // in a row with the sink
  Framed q_, k_, v_, result_;
  std::vector<std::pair<Op, Framed>> scales_;  // of q and k
  NodeSet after_;                              // the second product, on its way to a division

  Frame space_;  // [batch, heads, queries, keys]
  Digits key_heads_;

  Formulas formulas_;
  std::unordered_map<const Node*, NodePtr> formula_;
  Nodes followed_;  // in topological order
  std::vector<std::pair<Framed, NodePtr>> elements_;
  int repeated_ = 0;
  Nodes operands_ = Nodes(3);  // q, k, v, and what the rules capture
};

}  // namespace

std::vector<Chain> chains_into(const NodePtr& second, const Users& users) {
  std::vector<Chain> found;
  if (!is_plain_product(*second) || !is_half(second->dtype)) return found;
  for (const int side : {0, 1}) {
    if (second->shape.end()[side == 1 ? -2 : -1] > max_head_size) continue;
    const Sources sources(second->operands[side]);
    if (sources.draws)
      continue;  // a rule would call Philox for each score, and a map once for four
    for (const NodePtr& first : sources.products) {
      if (first->operands[0]->shape.back() > max_head_size) continue;
      for (const bool down : {false, true}) {
        try {
          Chain chain = ChainReader(first, second, side, down, users).read();
          // With no softmax to save, a kernel gains nothing if such an array is stored anyway.
          if (chain.attention->as<kind::Attention>()->rules->normalizes() ||
              (sources.products.size() == 1 && !sources.reads_others)) {
            found.push_back(std::move(chain));
          }
        } catch (const NoChain&) {  // NOLINT(bugprone-empty-catch): it stays as it was written
        }
      }
    }
  }
  return found;
}

}  // namespace warpfuse
