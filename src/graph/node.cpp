#include "graph/node.hpp"

#include <algorithm>
#include <atomic>
#include <bit>

#include "graph/kernel.hpp"
#include "process/interruption.hpp"

namespace warpfuse {
namespace {

thread_local const OriginPtr* current_origin = nullptr;

/// Destroying operands from a destructor would recurse once for each link of a chain. So the
/// outermost destructor keeps a list, and the ones that it triggers only add to it.
struct OwnedNode : Node {
  explicit OwnedNode(Node node) : Node(std::move(node)) {}
  ~OwnedNode() {
    static thread_local Nodes* dying = nullptr;
    if (dying != nullptr) {
      std::ranges::move(operands, std::back_inserter(*dying));
      return;
    }
    dying = &operands;
    while (!operands.empty()) {
      const NodePtr last = std::move(operands.back());
      operands.pop_back();
    }
    dying = nullptr;
  }
};

Typing typing_from_operands(const Node& node) {
  if (is_float(node.dtype) && node.dtype != float32) return Typing::fixed;
  if (const auto* number = node.as<kind::Constant>()) return number->typing;
  if (const auto* result = node.as<kind::Result>(); result != nullptr && result->typing) {
    return *result->typing;
  }
  if (const auto* map = node.as<kind::Map>()) {
    if (map->typing) return *map->typing;
    const bool names_a_type = map->op == Op::cast || map->op == Op::convert;
    if (names_a_type && node.dtype == float32) return Typing::fixed;
  } else if (const auto* product = node.as<kind::Matmul>()) {
    const bool is_usual = product->method <= kind::Matmul::Method::native &&
                          node.operands.size() == 2 && node.operands[0]->dtype == float32;
    if (!is_usual) return Typing::fixed;
  } else if (!node.is<kind::View, kind::Reshape, kind::Concat, kind::Gather, kind::Scatter,
                      kind::Reduce, kind::Materialize, kind::Scan, kind::Argsort, kind::Result>()) {
    return Typing::fixed;
  }
  std::optional<Typing> of_floats;
  Typing of_integers = Typing::fixed;
  for (const NodePtr& operand : node.operands) {
    if (is_float(operand->dtype)) {
      of_floats = std::min(of_floats.value_or(Typing::yields), operand->typing);
    } else {
      of_integers = std::max(of_integers, operand->typing);
    }
  }
  return of_floats.value_or(of_integers);
}

}  // namespace

bool kind::Constant::operator==(const Constant& other) const {
  const auto bits = [](auto number) { return std::bit_cast<std::uint64_t>(number); };
  return value.index() == other.value.index() &&
         std::visit(bits, value) == std::visit(bits, other.value);
}

OriginScope::OriginScope(OriginPtr origin) : origin_(std::move(origin)), outer_(current_origin) {
  if (origin_) current_origin = &origin_;
}
OriginScope::~OriginScope() { current_origin = outer_; }

NodePtr make_node(Kind kind, DType dtype, Shape shape, Nodes operands) {
  check_interruption();  // every long stage of planning makes nodes or walks them
  Node node{std::move(kind), dtype, std::move(shape), std::move(operands)};
  check_shape(name(node), node.shape);
  node.typing = typing_from_operands(node);
  if (current_origin != nullptr) node.origin = *current_origin;
  if (node.size() == 0) {
    node.kind =
        kind::Constant{is_float(dtype) ? Number(0.0) : Number(std::int64_t{0}), node.typing};
    node.operands.clear();
  }
  return std::make_shared<OwnedNode>(std::move(node));
}

std::string_view name(const Node& node) {
  if (const auto* map = node.as<kind::Map>()) return info(map->op).name;
  if (const auto* reduce = node.as<kind::Reduce>()) return name(reduce->reduction);
  if (is_opaque_result(node)) return name(*node.operands[0]);
  if (node.kind == Kind(kind::Scan{Reduction::prod})) return "cumulative_prod";
  if (const auto* collective = node.as<kind::Collective>()) return name(collective->exchange);
  if (const KernelInfo* kernel = kernel_info(node)) return kernel->name;
  static constexpr std::array names = {
      "input",      "scalar",  "constant",       "iota",
      "draw",       "map",     "view",           "reshape",
      "concat",     "pad",     "gather",         "scatter",
      "reduce",     "matmul",  "attention",      "attention gradient",
      "custom_vjp", "lse",     "copy",           "scores",
      "kernel",     "iterate", "cumulative_sum", "argsort",
      "collective", "stand-in"};
  static_assert(names.size() + 1 == std::variant_size_v<Kind>);
  const auto* composite = node.as<kind::Composite>();
  return composite != nullptr ? composite->name : names.at(node.kind.index());
}

std::string_view name(Reduction reduction) {
  static constexpr std::array names = {"sum",    "prod",   "max",     "min",
                                       "argmax", "argmin", "sum_exp", "squared_deviations"};
  return names.at(static_cast<std::size_t>(reduction));
}

std::string_view name(Exchange exchange) {
  static constexpr std::array names = {"all_reduce", "all_gather", "reduce_scatter", "all_to_all",
                                       "shift"};
  return names.at(static_cast<std::size_t>(exchange));
}

std::vector<Spec> result_specs(const Node& opaque) {
  if (opaque.is<kind::Scan>()) return {{opaque.operands[0]->shape, opaque.operands[0]->dtype}};
  if (const auto* sort = opaque.as<kind::Argsort>()) {
    Shape shape = opaque.operands[0]->shape;
    shape.back() = sort->kept;
    return {{shape, int32}};
  }
  if (const auto* how = opaque.as<kind::Collective>()) {
    Shape shape = opaque.operands[0]->shape;
    if (how->exchange == Exchange::all_gather) shape = stacked(shape, how->size);
    if (how->exchange == Exchange::reduce_scatter) shape.erase(shape.begin());
    return {{shape, opaque.operands[0]->dtype}};
  }
  const auto& loop = *opaque.as<kind::Loop>();
  std::vector<Spec> specs;
  for (const NodePtr& output : loop.step->outputs) {
    const bool is_state = std::ssize(specs) < loop.states;
    specs.push_back({is_state ? output->shape : stacked(output->shape, loop.count), output->dtype});
  }
  return specs;
}

Nodes opaque_results(Kind kind, Nodes operands) {
  const NodePtr node = make_node(std::move(kind), float32, {}, std::move(operands));
  Nodes results;
  for (const auto& [shape, dtype] : result_specs(*node)) {
    results.push_back(result_of(node, static_cast<int>(results.size()), dtype, shape));
  }
  return results;
}

std::int64_t next_serial() {
  static std::atomic<std::int64_t> serials = 0;
  return serials++;
}

std::int64_t serial_of(const Node& node) {
  if (const auto* scatter = node.as<kind::Scatter>()) return scatter->serial;
  if (const auto* collective = node.as<kind::Collective>()) return collective->serial;
  if (const auto* loop = node.as<kind::Loop>()) return loop->serial;
  return node.is<kind::Materialize>() ? node.as<kind::Materialize>()->serial : -1;
}

NodePtr with_serial(const Node& node, std::int64_t serial) {
  Kind kind = node.kind;
  std::visit(
      [&](auto& how) {
        if constexpr (requires { how.serial; }) how.serial = serial;
      },
      kind);
  return make_node(kind, node.dtype, node.shape, node.operands);
}

NodePtr materialized(const NodePtr& x) {
  return make_node(kind::Materialize{next_serial()}, x->dtype, x->shape, {x});
}

NodePtr in_next_turn(const NodePtr& x) {
  return x->is<kind::Scatter>() ? with_serial(*x, next_serial()) : x;
}

Nodes topological_order(const Nodes& roots, const std::function<bool(const Node&)>& is_end) {
  check_interruption();
  struct Visit {
    const NodePtr* node;
    std::size_t next_operand = 0;
  };
  Nodes order;
  std::unordered_set<const Node*> seen;
  std::vector<Visit> path;
  const auto enter = [&](const NodePtr& node) {
    if (!seen.insert(node.get()).second) return;
    path.push_back({&node, is_end && is_end(*node) ? node->operands.size() : 0});
  };
  for (const NodePtr& root : roots) {
    enter(root);
    while (!path.empty()) {
      auto& [node, next_operand] = path.back();
      if (next_operand < (*node)->operands.size()) {
        enter((*node)->operands[next_operand++]);
      } else {
        order.push_back(*node);
        path.pop_back();
      }
    }
  }
  return order;
}

}  // namespace warpfuse
