#pragma once

#include <set>
#include <string>

#include "graph/slide.hpp"
#include "step/step.hpp"

namespace warpfuse {

/// The device's name for a type, as it lies in memory.
std::string_view device_type(DType dtype);

/// A kernel's one parameter, as source and as bytes. Each method declares a member, unless it has
/// done so before, and returns the member's name.
class KernelArguments {
 public:
  std::string number(std::string name, DType dtype, Number value);
  /// A slot's word plus an offset: a pointer, or a double.
  std::string from_slot(std::string name, std::string_view type, Address address);
  /// Of int32 or int64.
  std::string divider(std::string name, DType dtype, std::int64_t divisor);
  std::string dividers(std::string name, DType dtype, const Shape& divisors);
  std::string numbers(std::string name, const Strides& values);
  /// A `BandOrder`, as device/tiles.cuh declares it.
  std::string band_order(std::string name, std::int64_t down, std::int64_t height,
                         std::int64_t across);
  /// A `Tiled`, as device/tiles.cuh declares it: for TMA, or else for device/copy_loader.cuh.
  std::string tiled(std::string name, Address address, const TensorMap& map,
                    std::int64_t inner_batch, bool for_tma);
  /// An `Im2col`, as device/im2col.cuh declares it. The map's rows are the pixels of whole images,
  /// and each tap takes `tap_columns` of a patch, with the last first if they are `flipped`.
  std::string im2col(std::string name, Address address, TensorMap map,
                     const std::vector<Slide>& slides, std::int64_t tap_columns, bool flipped,
                     bool for_tma);
  /// A struct of other arguments, with no tensor map among them. It is aligned to 8 bytes.
  std::string nested(std::string_view type, std::string name, const KernelArguments& inner);

  const std::string& declarations() const { return declarations_; }
  void fill(KernelCall& call) const;

 private:
  bool declare(std::string_view type, const std::string& name, std::string_view suffix = "");
  template <class T>
  void append(T value);
  void append_divider(DType dtype, std::int64_t divisor);
  void append_map(Address address, TensorMap map, bool for_tma);
  void align(bool for_tma);

  std::set<std::string> names_;
  std::string declarations_;
  std::vector<std::byte> bytes_;
  std::vector<Patch> patches_;
  std::vector<TensorMap> tensor_maps_;
};

}  // namespace warpfuse
