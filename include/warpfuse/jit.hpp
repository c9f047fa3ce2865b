// `jit`: turns a function of Exprs into a function of Tensors.
#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "warpfuse/arguments.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse {
namespace detail {

/// A Program, and the lengths of the vectors in its function's result.
struct Traced {
  Program program;
  std::vector<std::size_t> lengths;
};

/// A function's traces, by their arguments' key. Bounded and thread-safe.
class TraceCache {
 public:
  TraceCache();
  std::shared_ptr<const Traced> find(const Arguments& arguments) const;
  std::shared_ptr<const Traced> insert(const Arguments& arguments, Traced traced) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Throws unless it is empty.
void refuse_target(std::string_view target);

/// Runs into the caller's outputs, or else into fresh ones, and returns them.
std::vector<Tensor> run(const Program& program, Arguments& arguments);

/// Hands out a call's outputs in the order that `Result::flatten` listed them.
struct OutputReader {
  Tensor* tensor;
  const std::size_t* length;
};

/// Takes a function's result apart into Exprs, and builds the same structure from Tensors.
template <class T>
struct Result {
  static_assert(std::same_as<T, Expr>, "return an Expr, or tuples and vectors of them");
  static void flatten(const Expr& value, std::vector<Expr>& flat, std::vector<std::size_t>&) {
    flat.push_back(value);
  }
  static Tensor build(OutputReader& reader) { return std::move(*reader.tensor++); }
};

template <class T>
struct Result<std::vector<T>> {
  static void flatten(const std::vector<T>& values, std::vector<Expr>& flat,
                      std::vector<std::size_t>& lengths) {
    lengths.push_back(values.size());
    for (const T& value : values) Result<T>::flatten(value, flat, lengths);
  }
  static auto build(OutputReader& reader) {
    std::vector<decltype(Result<T>::build(reader))> values(*reader.length++);
    for (auto& value : values) value = Result<T>::build(reader);
    return values;
  }
};

template <class... T>
struct Result<std::tuple<T...>> {
  static void flatten(const std::tuple<T...>& values, std::vector<Expr>& flat,
                      std::vector<std::size_t>& lengths) {
    std::apply([&](const T&... value) { (Result<T>::flatten(value, flat, lengths), ...); }, values);
  }
  static auto build(OutputReader& reader) {
    // Braces evaluate from left to right.
    return std::tuple<decltype(Result<T>::build(reader))...>{Result<T>::build(reader)...};
  }
};

template <class A, class B>
struct Result<std::pair<A, B>> : Result<std::tuple<A, B>> {};

template <class T>
concept Symbolic = std::same_as<T, Expr> || std::same_as<T, std::vector<Expr>>;

}  // namespace detail

/// A function made ready for arguments of one kind.
class Prepared {
 public:
  Prepared(const Program& program, const detail::Arguments& arguments);

  /// Takes the function's arguments and `out(...)`. Never compiles, loads or allocates.
  template <class... Args>
  void launch(const Args&... args) const {
    launch_packed(detail::Arguments(args...));
  }

 private:
  void launch_packed(const detail::Arguments& arguments) const;

  PreparedProgram program_;
  std::string key_;
};

/// What `jit` returns. Copies share their caches, and any thread may call.
///
/// Tensors (or Specs, where nothing runs) and floating-point numbers reach the function as Exprs,
/// and vectors of them as vectors of Exprs. Integers, booleans, enumerations, strings and Shapes
/// reach it as they are, and each new value traces it again. `Options`, `out(...)` and
/// `target(...)` may stand anywhere among the arguments, and do not reach it.
template <class Function>
class Jitted {
 public:
  explicit Jitted(Function function) : function_(std::move(function)) {}

  template <class... Args>
  auto operator()(const Args&... args) const {
    if constexpr ((detail::Symbolic<Args> || ...)) {
      return std::invoke(function_, args...);  // inside another trace
    } else {
      detail::Arguments arguments(args...);
      const auto traced = trace(arguments, args...);
      std::vector<Tensor> outputs = detail::run(traced->program, arguments);
      detail::OutputReader reader{outputs.data(), traced->lengths.data()};
      return detail::Result<decltype(apply(std::declval<Trace&>(), args...))>::build(reader);
    }
  }

  /// The plan, with what the compiler made of each kernel. See `Program::explain`.
  template <class... Args>
  Report explain(const Args&... args) const {
    const detail::Arguments arguments(args...);
    return trace(arguments, args...)->program.explain(arguments.call(), arguments.target());
  }

  /// The same, with each step timed on the GPU. See `Program::profile`.
  template <class... Args>
  Report profile(const Args&... args) const {
    const detail::Arguments arguments(args...);
    detail::refuse_target(arguments.target());
    return trace(arguments, args...)->program.profile(arguments.call());
  }

  /// Fills the kernel caches, so that the first real call compiles nothing.
  template <class... Args>
  Report precompile(const Args&... args) const {
    const detail::Arguments arguments(args...);
    return trace(arguments, args...)->program.precompile(arguments.call(), arguments.target());
  }

  /// Specs stand for aligned row-major tensors that do not overlap. For anything else, pass
  /// tensors that lie as the real ones will.
  template <class... Args>
  Prepared prepare(const Args&... args) const {
    const detail::Arguments arguments(args...);
    return Prepared(trace(arguments, args...)->program, arguments);
  }

 private:
  template <class>
  friend class Chunked;

  template <class... Args>
  auto apply(Trace& trace, const Args&... args) const {
    // Braces evaluate from left to right, which numbers the inputs as `Arguments` does.
    std::tuple<decltype(detail::parameter(trace, args))...> parameters{
        detail::parameter(trace, args)...};
    auto flat = std::apply([](auto&... parts) { return std::tuple_cat(parts...); }, parameters);
    static_assert(
        detail::applicable<Function, decltype(flat)>,
        "the function does not take these arguments; tensors and floats reach it as Expr");
    return std::apply(function_, std::move(flat));
  }

  template <class... Args>
  std::shared_ptr<const detail::Traced> trace(const detail::Arguments& arguments,
                                              const Args&... args) const {
    if (auto found = traces_.find(arguments)) return found;
    Trace trace;
    auto result = apply(trace, args...);
    std::vector<Expr> outputs;
    std::vector<std::size_t> lengths;
    detail::Result<decltype(result)>::flatten(result, outputs, lengths);
    return traces_.insert(arguments, {trace.finish(outputs), std::move(lengths)});
  }

  Function function_;
  detail::TraceCache traces_;
};

template <class Function>
Jitted<Function> jit(Function function) {
  return Jitted<Function>(std::move(function));
}

}  // namespace warpfuse
