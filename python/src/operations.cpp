// The C++ array math as `_core.ops`, with positional arguments. Python adds names and defaults.

#include <fmt/ranges.h>

#include <functional>
#include <string>
#include <tuple>

#include "arrays.hpp"
#include "nn/pooling.hpp"
#include "support.hpp"
#include "tracing.hpp"
#include "warpfuse/attention.hpp"
#include "warpfuse/dist.hpp"
#include "warpfuse/linear_attention.hpp"
#include "warpfuse/math.hpp"
#include "warpfuse/nn.hpp"
#include "warpfuse/precision.hpp"
#include "warpfuse/random.hpp"

namespace warpfuse::python {
namespace {

template <class T, template <class...> class Template>
constexpr bool is_a = false;
template <template <class...> class Template, class... Args>
constexpr bool is_a<Template<Args...>, Template> = true;

/// A mask, a score, an activation, or a function of logits.
auto to_rule(nb::handle function, const char* what, const char* operation = "attention") {
  if (!PyCallable_Check(function.ptr())) {
    fail("the {} must be a function, not {}", what, class_name(function));
  }
  return [=](const auto&... arguments) {
    const nb::object result = function(wrap(arguments)...);
    try {
      return to_expr(result);
    } catch (const Error& error) {
      fail("{}: in what the {} returns: {}", operation, what, error.what());
    }
  };
}

/// Text and functions live as long as their Python objects.
template <class T>
T from_python(nb::handle object) {
  if constexpr (std::same_as<T, Expr>) {
    return to_expr(object);
  } else if constexpr (std::same_as<T, DType>) {
    return to_dtype(object);
  } else if constexpr (std::same_as<T, bool>) {
    return static_cast<bool>(nb::bool_(object));
  } else if constexpr (std::integral<T>) {
    const std::int64_t value = to_integer(object);
    if (!std::in_range<T>(value)) fail("{} is out of range", value);
    return static_cast<T>(value);
  } else if constexpr (std::same_as<T, std::string_view>) {
    if (!PyUnicode_Check(object.ptr())) fail("expected a string, not {}", class_name(object));
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(object.ptr(), &size);
    if (text == nullptr) nb::raise_python_error();
    return {text, static_cast<std::size_t>(size)};
  } else if constexpr (std::same_as<T, IndexMode>) {
    return object.is_none() ? IndexMode::raise : index_mode(from_python<std::string_view>(object));
  } else if constexpr (std::same_as<T, Precision>) {
    if (object.is_none()) return {};
    if (PyUnicode_Check(object.ptr())) return from_python<std::string_view>(object);
    return from_python<int>(object);
  } else if constexpr (std::same_as<T, Axes>) {
    return object.is_none() ? Axes() : Axes(from_python<std::vector<int>>(object));
  } else if constexpr (std::same_as<T, AttentionOptions>) {  // a tuple of the fields
    const auto number = [&](int field) { return from_python<std::optional<Expr>>(object[field]); };
    const nb::object mask = object[0], score = object[1];
    T options{.scale = number(2), .dropout = number(3), .seed = number(4)};
    if (PyCallable_Check(mask.ptr())) {
      options.mask = Mask(to_rule(mask, "mask"));
    } else if (!mask.is_none()) {
      options.mask = to_expr(mask);
    }
    if (!score.is_none()) options.score = to_rule(score, "score");
    return options;
  } else if constexpr (std::same_as<T, LinearAttentionOptions>) {
    const auto array = [&](int field) { return from_python<std::optional<Expr>>(object[field]); };
    return {array(0), array(1), array(2), array(3), array(4)};
  } else if constexpr (std::same_as<T, nn::LinearCrossEntropyOptions>) {
    T options{{},
              to_integer(object[1]),
              from_python<std::string_view>(object[2]),
              from_python<std::optional<std::int64_t>>(object[3])};
    const nb::object change = object[0];
    if (!change.is_none())
      options.logits = to_rule(change, "change of the logits", "linear_cross_entropy");
    return options;
  } else if constexpr (std::derived_from<T, nn::PerAxis>) {
    if constexpr (std::same_as<T, nn::ConvPadding>) {
      if (PyUnicode_Check(object.ptr())) return from_python<std::string_view>(object);
    }
    return T(to_shape(object));
  } else if constexpr (std::same_as<T, nn::ConvOptions>) {
    return {
        from_python<nn::PerAxis>(object[0]), from_python<nn::ConvPadding>(object[1]),
        from_python<nn::PerAxis>(object[2]), from_python<std::int64_t>(object[3]),
        from_python<bool>(object[4]),        from_python<std::optional<std::int64_t>>(object[5])};
  } else if constexpr (std::same_as<T, nn::ConvTransposeOptions>) {
    const auto each = [&](int field) { return from_python<nn::PerAxis>(object[field]); };
    return {each(0),
            each(1),
            each(2),
            from_python<std::int64_t>(object[3]),
            each(4),
            from_python<bool>(object[5]),
            from_python<std::optional<std::int64_t>>(object[6])};
  } else if constexpr (std::same_as<T, nn::MoeOptions>) {
    const nb::object activation = object[1];
    return {from_python<bool>(object[0]), to_rule(activation, "activation", "moe")};
  } else if constexpr (std::same_as<T, nn::ExpertWeights>) {
    if (!is_list_or_tuple(object)) return to_expr(object);
    if (nb::len(object) != 2) fail("weights must be one array, or a pair of values and scales");
    return std::pair(to_expr(object[0]), to_expr(object[1]));
  } else if constexpr (std::same_as<T, nn::MaxPoolOptions>) {
    return {from_python<std::optional<nn::PerAxis>>(object[0]).value_or(T().stride),
            from_python<nn::PerAxis>(object[1]), from_python<nn::PerAxis>(object[2]),
            from_python<bool>(object[3]), from_python<bool>(object[4])};
  } else if constexpr (std::same_as<T, nn::AvgPoolOptions>) {
    return {from_python<std::optional<nn::PerAxis>>(object[0]).value_or(T().stride),
            from_python<nn::PerAxis>(object[1]),
            from_python<bool>(object[2]),
            from_python<bool>(object[3]),
            from_python<std::optional<std::int64_t>>(object[4]),
            from_python<bool>(object[5])};
  } else if constexpr (std::same_as<T, nn::BatchNormOptions>) {
    return {from_python<bool>(object[0]), to_expr(object[1]), to_expr(object[2]),
            from_python<bool>(object[3])};
  } else if constexpr (std::same_as<T, nn::Pool>) {
    return {from_python<std::vector<Slide>>(object)};
  } else if constexpr (std::same_as<T, Slide>) {
    const auto field = [&](int i) { return to_integer(object[i]); };
    return {field(0), field(1), field(2), field(3), field(5), field(4)};  // padding comes first
  } else if constexpr (std::same_as<T, dist::Group>) {
    if (!nb::isinstance<T>(object))
      fail("expected a warpfuse.dist.Group, not {}", class_name(object));
    return nb::cast<T>(object);
  } else if constexpr (std::same_as<T, PagedCache>) {
    return {to_expr(object[0]),
            to_expr(object[1]),
            to_expr(object[2]),
            to_expr(object[3]),
            from_python<std::optional<Expr>>(object[4]),
            from_python<std::optional<Expr>>(object[5])};
  } else if constexpr (is_a<T, std::optional>) {
    return object.is_none() ? T() : T(from_python<typename T::value_type>(object));
  } else if constexpr (is_a<T, std::pair>) {
    const Shape pair = to_shape(object);
    if (pair.empty() || pair.size() > 2) fail("expected one integer or two, not {}", pair);
    return {pair.front(), pair.back()};
  } else {
    using Item = typename T::value_type;
    T items;
    if (is_list_or_tuple(object) || PyRange_Check(object.ptr())) {
      for (nb::handle item : object) items.push_back(from_python<Item>(item));
    } else if (std::integral<Item>) {
      items.push_back(from_python<Item>(object));
    } else {
      fail("expected a list or tuple, not {}", class_name(object));
    }
    return items;
  }
}

template <class T>
nb::object to_python(const T& value) {
  if constexpr (std::same_as<T, Expr>) {
    return wrap(value);
  } else if constexpr (std::same_as<T, Attended> || std::same_as<T, LinearAttended> ||
                       is_a<T, std::pair>) {
    const auto& [first, second] = value;
    return nb::make_tuple(wrap(first), wrap(second));
  } else if constexpr (is_a<T, std::vector>) {
    nb::list items;
    for (const auto& item : value) items.append(to_python(item));
    return nb::tuple(items);
  } else {
    return nb::cast(value);
  }
}

template <class Result, class... Parameters, std::size_t... i>
nb::object invoke(const char* name, Result (*function)(Parameters...), const nb::args& args,
                  std::index_sequence<i...> /*positions*/) {
  if (args.size() != sizeof...(i)) fail("{} takes {} arguments", name, sizeof...(i));
  const auto convert = [&] {
    try {
      // Braces evaluate from left to right.
      return std::tuple<std::decay_t<Parameters>...>{
          from_python<std::decay_t<Parameters>>(args[i])...};
    } catch (const Error& error) {
      fail("{}: {}", name, error.what());
    }
  };
  return to_python(std::apply(function, convert()));
}

class Registry {
 public:
  explicit Registry(nb::module_ module) : module_(std::move(module)) {}

  template <class Result, class... Parameters>
  void operator()(const char* name, Result (*function)(Parameters...)) {
    add(name, [=](const nb::args& args) {
      return invoke(name, function, args, std::index_sequence_for<Parameters...>());
    });
  }

 private:
  // Every function is bound through this one signature, which keeps the build short.
  void add(const char* name, std::function<nb::object(const nb::args&)> call) {
    module_.def(
        name, [call = std::move(call)](const nb::args& args) { return call(args); },
        nb::call_guard<AtUsersLine>());
  }

  nb::module_ module_;
};

}  // namespace

void bind_operations(nb::module_& module) {
  nb::module_ ops = module.def_submodule("ops");
  Registry def(ops);
  for (const auto& [name, call] : unary_functions()) def(name, call);
  for (const auto& [name, call] : binary_functions()) def(name, call);

#define BIND(function) def(#function, function)
  BIND(where), BIND(clip), BIND(astype), BIND(can_cast), BIND(isdtype), BIND(finfo), BIND(iinfo);
  BIND(full), BIND(zeros), BIND(ones), BIND(empty), BIND(arange), BIND(linspace), BIND(eye);
  BIND(full_like), BIND(zeros_like), BIND(ones_like), BIND(empty_like);
  BIND(tril), BIND(triu), BIND(meshgrid);
  BIND(broadcast_shapes), BIND(broadcast_to), BIND(broadcast_arrays), BIND(reshape);
  BIND(expand_dims), BIND(squeeze), BIND(permute_dims), BIND(moveaxis), BIND(matrix_transpose);
  BIND(flip), BIND(concat), BIND(stack), BIND(unstack), BIND(repeat), BIND(tile), BIND(pad);
  BIND(take), BIND(take_along_axis), BIND(searchsorted);
  BIND(sum), BIND(prod), BIND(max), BIND(min), BIND(argmax), BIND(argmin), BIND(all), BIND(any);
  BIND(count_nonzero), BIND(mean), BIND(var), BIND(std), BIND(diff);
  BIND(cumulative_sum), BIND(cumulative_prod), BIND(sort), BIND(argsort);
  BIND(top_k), BIND(compress);
  BIND(vecdot), BIND(einsum);
  using Quantized = std::pair<Expr, Expr>;
  using Block = const std::optional<Shape>&;
  def("quantize", static_cast<Quantized (*)(const Expr&, DType, Block, bool)>(quantize));
  def("quantize_packed",
      static_cast<Quantized (*)(const Expr&, std::string_view, Block, bool)>(quantize));
  BIND(dequantize), BIND(scaled_matmul), BIND(grouped_matmul);
  using namespace nn;
  BIND(relu), BIND(sigmoid), BIND(silu), BIND(gelu), BIND(softplus);
  BIND(softmax), BIND(log_softmax), BIND(logsumexp), BIND(rms_norm), BIND(layer_norm);
  BIND(conv1d), BIND(conv2d), BIND(conv3d);
  BIND(conv_transpose1d), BIND(conv_transpose2d), BIND(conv_transpose3d);
  BIND(linear), BIND(cross_entropy), BIND(dropout), BIND(rope);
  BIND(linear_cross_entropy), BIND(linear_cross_entropy_with_lse);
  BIND(max_pool1d_with_indices), BIND(max_pool2d_with_indices), BIND(max_pool3d_with_indices);
  BIND(avg_pool1d), BIND(avg_pool2d), BIND(avg_pool3d);
  BIND(group_norm), BIND(batch_norm), BIND(batch_norm_with_running);
  BIND(pool_maxima), BIND(pool_maxima_gradient), BIND(pool_indices);
  BIND(pool_shares), BIND(pool_means), BIND(pool_means_gradient);
  using namespace random;
  BIND(uniform), BIND(normal);
  using namespace dist;
  BIND(all_reduce), BIND(all_gather), BIND(reduce_scatter), BIND(all_to_all), BIND(shift);
  BIND(halo), BIND(column_parallel_linear), BIND(row_parallel_linear), BIND(positions), BIND(shard);
#undef BIND

  using Ints = std::vector<int>;
  def("result_type", nb::overload_cast<const std::vector<Expr>&>(result_type));
  def("matmul", nb::overload_cast<const Expr&, const Expr&, const Precision&>(matmul));
  def("roll", nb::overload_cast<const Expr&, const Shape&, const Axes&>(roll));
  def("tensordot", nb::overload_cast<const Expr&, const Expr&, int>(tensordot));
  def("tensordot_axes",
      nb::overload_cast<const Expr&, const Expr&, const Ints&, const Ints&>(tensordot));
  def("attention", attention_with_lse);
  def("linear_attention", linear_attention_with_state);
  def("ring_attention", ring_attention_with_lse);
  def("moe", nn::moe);
  def("parallel_moe", dist::moe);
  def("paged_attention", paged_attention_with_lse);
  def("dtype", +[](DType dtype) { return dtype; });
  ops.def(
      "asarray",
      [](const nb::args& args) {
        const auto dtype = from_python<std::optional<DType>>(args[1]);
        return wrap(asarray(to_expr(args[0], dtype), dtype));
      },
      nb::call_guard<AtUsersLine>());
}

}  // namespace warpfuse::python
