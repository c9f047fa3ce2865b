// One call's Python arguments, sorted by the design's rules.
#pragma once

#include <array>
#include <functional>
#include <memory_resource>
#include <string>

#include "arrays.hpp"
#include "warpfuse/program.hpp"

namespace warpfuse::python {

/// The same nest of tuples, lists and dicts, with everything else in it replaced, in order.
nb::object map_leaves(nb::handle tree, const std::function<nb::object(nb::handle)>& replace);

/// A small call fits in `buffer_`, and so stays off the heap.
class Arguments {
  std::array<std::byte, 8192> buffer_;
  std::pmr::monotonic_buffer_resource memory_{buffer_.data(), buffer_.size()};

 public:
  /// With `constant_floats`, floats key the trace as integers do.
  Arguments(const nb::tuple& args, const nb::dict& kwargs, bool runs, bool constant_floats,
            bool follows_autocast = true);

  /// Equal for calls that trace alike, as long as `objects` live.
  nb::bytes key() const { return nb::bytes(key_.data(), key_.size()); }
  /// The pair (args, kwargs) that the traced function gets: arrays and floats are Exprs.
  nb::object parameters(Trace& trace) const;

  /// Describes one more array of this call. The first one decides what the results are.
  ArrayView view(nb::handle array, Use use);
  const ArrayView& add_input(nb::handle array);

  /// Which inputs PyTorch's autograd wants gradients for. Empty if there are none.
  std::vector<bool> tracked() const;
  /// The type of products, where PyTorch's autocast is on.
  std::optional<DType> autocast() const { return autocast_; }
  bool is_torch() const { return library_ != nullptr && library_->torch != nullptr; }
  bool runs() const { return runs_; }
  /// Whether the arrays are on PyTorch's meta device, where a call only makes its results.
  bool is_meta() const { return is_meta_; }

  /// Null if the call has no arrays.
  const Library* library() const { return library_; }
  nb::handle first_array() const { return first_array_; }
  Location location() const { return location_; }

  std::pmr::vector<ArrayView> inputs{&memory_};
  std::pmr::vector<nb::object> arrays{&memory_};  // of each input
  std::pmr::vector<double> scalars{&memory_};
  std::pmr::vector<ArrayView> outputs{&memory_};
  std::pmr::vector<nb::object> results{&memory_};  // the array of each output
  std::pmr::vector<nb::object> objects{&memory_};  // in the key by their address

 private:
  enum class Tag : char { array, scalar, number, big_number, constant, text, object, items };
  void add(nb::handle value, bool is_constant, int depth);
  void add_items(nb::handle container, bool is_constant, int depth);
  void add_key(Tag tag, std::uint64_t word);
  void add_text(Tag tag, nb::handle text);
  void add_object(nb::handle object);

  nb::handle args_, kwargs_;
  bool runs_, constant_floats_, is_meta_ = false;
  std::optional<DType> autocast_;
  std::pmr::string key_{&memory_};
  Views views_{&memory_};
  const Library* library_ = nullptr;
  nb::object first_array_;
  Location location_;
};

}  // namespace warpfuse::python
