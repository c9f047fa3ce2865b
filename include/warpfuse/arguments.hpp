// What a jitted function may be called with.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <memory_resource>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <typeinfo>
#include <vector>

#include "warpfuse/program.hpp"

namespace warpfuse {

template <std::size_t count>
struct Out {
  std::array<std::span<const Tensor>, count> groups;
};

namespace detail {
inline std::span<const Tensor> group(const Tensor& tensor) { return {&tensor, 1}; }
inline std::span<const Tensor> group(const std::vector<Tensor>& tensors) { return tensors; }
}  // namespace detail

/// Python's `out=`: Tensors or vectors of them, one tensor for each result, in order. It refers
/// to its arguments, so write it inside the call.
template <class... Tensors>
Out<sizeof...(Tensors)> out(const Tensors&... tensors) {
  return {{detail::group(tensors)...}};
}

struct Target {
  std::string name;
};

/// Python's `target=`: a100, rtx3090, l40s, h100, h200, b200 or rtx5090.
inline Target target(std::string name) { return {std::move(name)}; }

namespace detail {

template <class T>
concept NumberKey = std::integral<T> || std::is_enum_v<T>;
template <class T>
concept StringKey = std::convertible_to<const T&, std::string_view>;

/// One call's arguments, sorted by kind. A small call fits in `buffer_`, and so stays off the heap.
class Arguments {
 public:
  template <class... Args>
  explicit Arguments(const Args&... args) {
    key_.reserve(256);
    inputs_.reserve(sizeof...(Args));
    (add(args), ...);
  }

  /// Equal for calls that trace alike.
  std::string_view key() const { return key_; }
  Call call() const { return {inputs_, scalars_, outputs_, options_}; }
  std::string_view target() const { return target_; }
  bool has_out() const { return has_out_; }
  const std::pmr::vector<const Tensor*>& output_tensors() const { return output_tensors_; }
  void add_output(const Tensor& tensor);

 private:
  enum class Tag : char { array, scalar, number, string, list };
  void add_key(Tag tag, std::uint64_t word);
  void add_array(const ArrayView& array);

  void add(const Tensor& tensor) { add_array(tensor.array_view()); }
  void add(const Spec& spec) { add_array(ArrayView::of(spec)); }
  void add(std::floating_point auto value) {
    add_key(Tag::scalar, 0);
    scalars_.push_back(static_cast<double>(value));
  }
  template <NumberKey T>
  void add(T value) {
    add_key(Tag::number, reinterpret_cast<std::uintptr_t>(&typeid(T)));
    add_key(Tag::number, static_cast<std::uint64_t>(value));
  }
  void add(const StringKey auto& value) {
    const std::string_view text = value;
    add_key(Tag::string, text.size());
    key_ += text;
  }
  template <class T>
  void add(const std::vector<T>& values) {
    add_key(Tag::list, values.size());
    for (const T& value : values) add(value);
  }
  void add(const Options& options) { options_ = options; }
  void add(const Target& target) { target_ = target.name; }
  template <std::size_t count>
  void add(const Out<count>& out) {
    has_out_ = true;
    for (const auto& tensors : out.groups) {
      for (const Tensor& tensor : tensors) add_output(tensor);
    }
  }

  std::array<std::byte, 8192> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};
  std::pmr::string key_{&memory_};
  std::pmr::vector<ArrayView> inputs_{&memory_};
  std::pmr::vector<double> scalars_{&memory_};
  std::pmr::vector<ArrayView> outputs_{&memory_};
  std::pmr::vector<const Tensor*> output_tensors_{&memory_};
  bool has_out_ = false;
  Options options_;
  std::string_view target_;
};

// What the traced function gets for an argument: a tuple of one value, or of none.

inline std::tuple<Expr> parameter(Trace& trace, const Spec& spec) { return trace.input(spec); }
inline std::tuple<Expr> parameter(Trace& trace, const Tensor& x) { return trace.input(x.spec()); }
std::tuple<Expr> parameter(Trace& trace, std::floating_point auto) { return trace.scalar(); }
template <NumberKey T>
std::tuple<T> parameter(Trace&, T value) {
  return value;
}
std::tuple<std::string> parameter(Trace&, const StringKey auto& text) { return std::string(text); }
template <class T>
auto parameter(Trace& trace, const std::vector<T>& values) {
  std::vector<std::tuple_element_t<0, decltype(parameter(trace, T()))>> parameters;
  parameters.reserve(values.size());
  for (const T& value : values) parameters.push_back(std::get<0>(parameter(trace, value)));
  return std::make_tuple(std::move(parameters));
}
inline std::tuple<> parameter(Trace&, const Options&) { return {}; }
inline std::tuple<> parameter(Trace&, const Target&) { return {}; }
template <std::size_t count>
std::tuple<> parameter(Trace&, const Out<count>&) {
  return {};
}

template <class Function, class Tuple>
constexpr bool applicable = false;
template <class Function, class... Parameters>
constexpr bool applicable<Function, std::tuple<Parameters...>> =
    std::invocable<const Function&, Parameters...>;

}  // namespace detail
}  // namespace warpfuse
