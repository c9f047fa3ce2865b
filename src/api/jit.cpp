#include "warpfuse/jit.hpp"

#include <fmt/ranges.h>

#include "runtime/bounded_cache.hpp"
#include "runtime/call_key.hpp"
#include "runtime/location.hpp"
#include "support.hpp"
#include "warpfuse/chunked.hpp"

namespace warpfuse {
namespace detail {
namespace {

/// The caller's outputs, or else fresh ones, which `arguments` then points to.
std::vector<Tensor> outputs_of(const Program& program, Arguments& arguments, bool on_host) {
  refuse_target(arguments.target());
  std::vector<Tensor> outputs;
  outputs.reserve(program.outputs().size());  // `arguments` will point into it
  if (arguments.has_out()) {
    for (const Tensor* tensor : arguments.output_tensors()) outputs.push_back(*tensor);
    return outputs;
  }
  const Call call = arguments.call();
  require_arrays(call);
  const Location location = on_host ? Location::cpu() : location_of(call);
  const Options options = on_host ? Options{} : call.options;
  for (const Spec& spec : program.outputs()) {
    outputs.push_back(Tensor::empty(spec.shape, spec.dtype, location, options));
    arguments.add_output(outputs.back());
  }
  return outputs;
}

}  // namespace

void Arguments::add_key(Tag tag, std::uint64_t word) {
  key_.push_back(static_cast<char>(tag));
  key_.append(reinterpret_cast<const char*>(&word), sizeof(word));
}

void Arguments::add_array(const ArrayView& array) {
  add_key(Tag::array, array.shape.size() << 8 | static_cast<std::size_t>(array.dtype));
  key_.append(reinterpret_cast<const char*>(array.shape.data()), array.shape.size_bytes());
  inputs_.push_back(array);
}

void Arguments::add_output(const Tensor& tensor) {
  outputs_.reserve(4);
  output_tensors_.reserve(4);
  outputs_.push_back(tensor.array_view());
  output_tensors_.push_back(&tensor);
}

struct TraceCache::State {
  static constexpr std::size_t max_traces = 1024;
  BoundedCache<Traced> traces{max_traces};
};

TraceCache::TraceCache() : state_(std::make_shared<State>()) {}

std::shared_ptr<const Traced> TraceCache::find(const Arguments& arguments) const {
  return state_->traces.find(arguments.key());
}

std::shared_ptr<const Traced> TraceCache::insert(const Arguments& arguments, Traced traced) const {
  return state_->traces.insert(arguments.key(), std::make_shared<Traced>(std::move(traced)));
}

void refuse_target(std::string_view target) {
  if (target.empty()) return;
  fail("target({}) is for explain and precompile; a call runs where its arrays lie", target);
}

std::vector<Tensor> run(const Program& program, Arguments& arguments) {
  std::vector<Tensor> outputs = outputs_of(program, arguments, /*on_host=*/false);
  program.run(arguments.call());
  return outputs;
}

std::vector<Tensor> run(const Chunker& chunker, const Program& program, Arguments& arguments,
                        const Progress& progress) {
  std::vector<Tensor> outputs = outputs_of(program, arguments, /*on_host=*/true);
  chunker.run(program, arguments.call(), progress);
  return outputs;
}

}  // namespace detail

Prepared::Prepared(const Program& program, const detail::Arguments& arguments)
    : program_(program.prepare(arguments.call())), key_(arguments.key()) {}

void Prepared::launch_packed(const detail::Arguments& arguments) const {
  if (arguments.key() != key_) {
    std::vector<std::string> arrays;
    for (const ArrayView& array : arguments.call().inputs) {
      arrays.push_back(fmt::format("{}{}", name(array.dtype), array.shape));
    }
    fail("launch: the shapes, types, integers or strings are not those prepared; the arrays are {}",
         fmt::join(arrays, ", "));
  }
  program_.launch(arguments.call());
}

}  // namespace warpfuse
