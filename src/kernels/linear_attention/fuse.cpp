// Restates linear attention and its gradient as kernels, and the little array math between them.
#include <algorithm>
#include <ranges>

#include "gradient/composite.hpp"
#include "graph/views.hpp"
#include "kernels/linear_attention/chunks.hpp"
#include "math/internal_math.hpp"
#include "math/promotion.hpp"
#include "nn/linear_operands.hpp"
#include "support.hpp"

namespace warpfuse {
namespace {

NodePtr node_if_any(const std::optional<Expr>& x) { return x ? x->node() : nullptr; }

/// Each head so many times in a row, and the gradient of that.
Expr repeat_heads(const Expr& x, std::int64_t heads) {
  return x.shape()[1] == heads ? x : repeat(x, heads / x.shape()[1], 1);
}
Expr sum_heads(const Expr& x, std::int64_t heads) {
  const Shape& all = x.shape();
  return all[1] == heads ? x : sum(reshape(x, {all[0], heads, -1, all[2], all[3]}), 2);
}

/// Too few sweeps for the GPU each become several. That takes a sweep more, of a wider state, and a
/// small product for each piece.
std::int64_t count_pieces(const ChunkedCall& call, const Gpu& gpu) {
  const std::int64_t slabs = ceil_div(call.value_size, 64), wider = slabs + call.key_columns() / 64;
  const std::int64_t chunks = ceil_div(call.batch * call.length, call.sequences * chunk_length);
  const auto steps = [&](std::int64_t pieces) {
    const auto sweep = [&](std::int64_t blocks) {
      return ceil_div(chunks, pieces) *
             ceil_div(call.sequences * call.heads * pieces * blocks, gpu.sm_count);
    };
    constexpr int for_product = 8;  // two launches
    return sweep(slabs) + (pieces > 1 ? sweep(wider) + for_product * (pieces + 1) : 0);
  };
  return std::ranges::min(std::views::iota(1, 33), {}, steps);
}

/// The kernels have a state for each head of the result. So where several query heads share a value
/// head, they each get a copy of it.
class ChunkedAttention {
 public:
  ChunkedAttention(const nn::LinearOperands& given, const Gpu& gpu) : given_(given), x_(given) {
    const std::int64_t heads = std::max(x_.q.shape()[1], x_.v.shape()[1]);
    for (Expr* array : {&x_.v, &x_.state}) *array = repeat_heads(*array, heads);
    for (std::optional<Expr>* gate : {&x_.log_decay, &x_.beta}) {
      if (*gate) *gate = repeat_heads(**gate, heads);
    }
    const Shape& state = x_.state.shape();
    call_ = {.dtype = x_.v.dtype(),
             .batch = x_.v.shape()[0],
             .heads = heads,
             .length = x_.v.shape()[2],
             .sequences = state[0],
             .key_size = state[2],
             .value_size = state[3],
             .packed = x_.ends.has_value(),
             .decays = x_.log_decay.has_value(),
             .by_channel = x_.log_decay && x_.log_decay->shape()[3] > 1,
             .delta = x_.beta.has_value(),
             .fixed_scale = known_double(x_.scale).value_or(1)};
    call_.pieces = count_pieces(call_, gpu);
  }

  const ChunkedCall& call() const { return call_; }

  Nodes values() const {
    ChunkArrays swept = sweep(ChunkKernel::forward, pairs(), x_.v, x_.state);
    const std::int64_t heads = given_.v.shape()[1];
    return {cut(swept["results"], x_.v).node(),
            slice(swept["last"], 1, 0, heads, call_.heads / heads)};
  }

  Nodes gradients(const Expr& d_out, const Expr& d_last) const {
    const std::int64_t value_heads = given_.v.shape()[1], copies = call_.heads / value_heads;
    const ChunkArrays shared = pairs();
    ChunkArrays replay = sweep(ChunkKernel::replay, shared, x_.v, x_.state);
    const Expr flow = repeat_heads(d_last, call_.heads);
    ChunkArrays back =
        sweep(ChunkKernel::backward, shared, d_out, copies > 1 ? flow / copies : flow);

    const std::int64_t panels = call_.key_columns() / 64;
    ChunkArrays operands = tokens_and_gates();
    operands.insert({{"d_out", d_out.node()},
                     {"u", call_.delta ? replay["results"] : x_.v.node()},
                     {"dv", call_.delta ? back["results"] : nullptr},
                     {"states", replay["states"]},
                     {"flows", back["states"]}});
    ChunkArrays found = chunk_kernel(
        ChunkKernel::gradients, call_, operands,
        {tokens("dq", call_.key_size), tokens("dk", call_.key_size), gates("d_beta", panels),
         gates("d_log_decay", call_.by_channel ? call_.key_size : panels)});

    const auto for_gate = [&](const std::optional<Expr>& gate, const NodePtr& parts) {
      if (!gate) return zeros({0}, float32);
      const Expr each = gate->shape()[3] > 1 ? Expr(parts) : sum(Expr(parts), -1, true);
      return converted(sum_heads(each, value_heads), cotangent_type(gate->dtype()));
    };
    const auto for_tokens = [&](const Expr& of, const NodePtr& each) {
      return sum_heads(cut(each, of), of.shape()[1]);
    };
    return nodes_of(
        {for_tokens(given_.q, found["dq"]), for_tokens(given_.k, found["dk"]),
         for_tokens(given_.v, back["results"]), sum_heads(Expr(back["last"]), value_heads),
         for_gate(x_.log_decay, found["d_log_decay"]), for_gate(x_.beta, found["d_beta"])});
  }

 private:
  /// Its rows are whole vectors, so it may have to be `cut`.
  ChunkResult tokens(std::string_view name, std::int64_t columns) const {
    return {
        name, {{call_.batch, call_.heads, call_.length, round_up(columns, 8)}, call_.dtype}, true};
  }
  static Expr cut(const NodePtr& rows, const Expr& like) {
    return Expr(slice(rows, 3, 0, like.shape()[3]));
  }
  ChunkResult gates(std::string_view name, std::int64_t columns) const {
    return {name, {{call_.batch, call_.heads, call_.length, columns}, float32}};
  }
  ChunkResult matrices(std::string_view name, std::int64_t rows, std::int64_t columns) const {
    return {name, {{call_.chunks(), rows, columns}, call_.dtype}};
  }

  ChunkArrays tokens_and_gates() const {
    return {{"q", x_.q.node()},
            {"k", x_.k.node()},
            {"log_decay", node_if_any(x_.log_decay)},
            {"beta", node_if_any(x_.beta)},
            {"scale", known_double(x_.scale) ? nullptr : x_.scale.node()},
            {"ends", node_if_any(x_.ends)}};
  }

  /// What the sweeps read of the chunks.
  ChunkArrays pairs() const {
    ChunkArrays made =
        chunk_kernel(ChunkKernel::pairs, call_, tokens_and_gates(),
                     {matrices("scores", chunk_length, chunk_length),
                      matrices("inverse", chunk_length, chunk_length),
                      {"factors", {{call_.chunks(), call_.factor_bytes() / 4}, float32}},
                      tokens("queries", call_.key_size),
                      tokens("reads", call_.key_size),
                      tokens("writes", call_.key_size)});
    if (!call_.delta) made.erase("inverse");
    if (!call_.delta || !call_.by_channel) made.erase("reads");
    made["q"] = call_.by_channel ? made["queries"] : x_.q.node();
    if (!call_.by_channel) made["writes"] = x_.k.node();
    made.erase("queries");
    return made;
  }

  /// One launch, from each piece's first state. Columns of that beyond the values' meet zeros.
  ChunkArrays sweep_pieces(ChunkKernel kernel, ChunkArrays operands, const Expr& values,
                           const Expr& first) const {
    ChunkedCall call = call_;
    call.value_size = first.shape()[3];
    if (kernel == ChunkKernel::replay) operands.erase("q"), operands.erase("scores");
    operands.insert({{"values", values.node()},
                     {"first", known_double(first) == 0.0 ? nullptr : first.node()},
                     {"ends", node_if_any(x_.ends)}});
    return chunk_kernel(kernel, call, operands,
                        {tokens("results", call.value_size),
                         matrices("states", call.value_size, call.key_columns()),
                         {"last", {first.shape(), float32}}});
  }

  /// A piece takes a state S to N + M S. From the state [0 I], a sweep ends with [N M].
  ChunkArrays sweep(ChunkKernel kernel, const ChunkArrays& operands, const Expr& values,
                    const Expr& first) const {
    const std::int64_t pieces = call_.pieces, rows = call_.key_size, columns = call_.value_size;
    if (pieces == 1) return sweep_pieces(kernel, operands, values, first);
    const bool reverse = kernel == ChunkKernel::backward;
    const auto by_piece = [&](const NodePtr& x) {
      return reshape(Expr(x), {call_.sequences, pieces, call_.heads, rows, -1});
    };
    const Expr basis =
        astype(expand_dims(arange(rows), 1) + columns == arange(columns + rows), float32);
    const Shape batch{call_.sequences * pieces, call_.heads};
    const Expr maps = by_piece(
        sweep_pieces(reverse ? kernel : ChunkKernel::replay, operands, values,
                     broadcast_to(basis, with_matrix(batch, rows, columns + rows)))["last"]);
    Exprs firsts{first};
    while (std::ssize(firsts) < pieces) {
      const Expr map =
          maps(Slice{}, reverse ? pieces - std::ssize(firsts) : std::ssize(firsts) - 1);
      firsts.push_back(map(ellipsis, Slice{0, columns}) +
                       matmul(map(ellipsis, Slice{columns}), firsts.back()));
    }
    if (reverse) std::ranges::reverse(firsts);
    ChunkArrays swept = sweep_pieces(kernel, operands, values,
                                     reshape(stack(firsts, 1), with_matrix(batch, rows, columns)));
    swept["last"] = by_piece(swept["last"])(Slice{}, reverse ? 0 : pieces - 1).node();
    return swept;
  }

  nn::LinearOperands given_, x_;
  ChunkedCall call_;
};

Nodes fuse_linear_attention(const Nodes& outputs, const Signature&, const Gpu& gpu) {
  return expand_composites(outputs, [&](const Node& node) {
    if (name(node) != nn::linear_name && name(node) != nn::linear_gradient_name) return Nodes{};
    const ScopedValue cast(autocast_type(), {});
    const ChunkedAttention attention(nn::LinearOperands::of(node), gpu);
    if (!chunk_kernels_take(attention.call(), gpu)) return by_definition(node);
    if (name(node) == nn::linear_name) return attention.values();
    return attention.gradients(Expr(node.operands.end()[-2]), Expr(node.operands.back()));
  });
}

}  // namespace

extern const Family linear_attention_family{.expand = fuse_linear_attention,
                                            .choices = chunk_choices};

}  // namespace warpfuse
