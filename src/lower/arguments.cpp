#include "lower/arguments.hpp"

#include <bit>
#include <cstring>
#include <ranges>

#include "support.hpp"

namespace warpfuse {

std::string_view device_type(DType dtype) {
  switch (dtype) {
    case bool_: return "bool";
    case int8: return "signed char";
    case uint8: return "unsigned char";
    case int32: return "int";
    case int64: return "long long";
    case float32: return "float";
    case float64: return "double";
    default: return name(dtype);
  }
}

bool KernelArguments::declare(std::string_view type, const std::string& name,
                              std::string_view suffix) {
  if (!names_.insert(name).second) return false;
  declarations_ += fmt::format("  {} {}{};\n", type, name, suffix);
  return true;
}

template <class T>
void KernelArguments::append(T value) {
  const std::int64_t position = round_up(std::ssize(bytes_), sizeof(T));
  bytes_.resize(position + sizeof(T));
  std::memcpy(&bytes_[position], &value, sizeof(T));
}

std::string KernelArguments::number(std::string name, DType dtype, Number value) {
  if (!declare(device_type(dtype), name)) return name;
  std::visit(
      [&](auto number) {
        switch (dtype) {
          case float32: return append(static_cast<float>(number));
          case float64: return append(static_cast<double>(number));
          case int32: return append(static_cast<std::int32_t>(number));
          case int64: return append(static_cast<std::int64_t>(number));
          default: return append(static_cast<std::uint8_t>(number));
        }
      },
      value);
  return name;
}

std::string KernelArguments::from_slot(std::string name, std::string_view type, Address address) {
  if (!declare(type, name)) return name;
  append(address.offset);
  patches_.push_back({static_cast<int>(bytes_.size()) - 8, address.slot});
  return name;
}

void KernelArguments::append_divider(DType dtype, std::int64_t divisor) {
  const int shift = std::bit_width(static_cast<std::uint64_t>(divisor - 1));
  const __uint128_t excess = (__uint128_t{1} << shift) - divisor;
  const auto multiplier = static_cast<std::int64_t>((excess << 8 * itemsize(dtype)) / divisor + 1);
  for (const std::int64_t field : {divisor, multiplier, std::int64_t{shift}}) {
    dtype == int64 ? append(field) : append(static_cast<std::int32_t>(field));
  }
}

std::string KernelArguments::divider(std::string name, DType dtype, std::int64_t divisor) {
  if (declare(fmt::format("Divider<{}>", device_type(dtype)), name)) append_divider(dtype, divisor);
  return name;
}

std::string KernelArguments::dividers(std::string name, DType dtype, const Shape& divisors) {
  if (declare(fmt::format("Divider<{}>", device_type(dtype)), name,
              fmt::format("[{}]", divisors.size()))) {
    for (const std::int64_t divisor : divisors) append_divider(dtype, divisor);
  }
  return name;
}

std::string KernelArguments::numbers(std::string name, const Strides& values) {
  if (!declare("long long", name, fmt::format("[{}]", values.size()))) return name;
  for (const std::int64_t value : values) append(value);
  return name;
}

std::string KernelArguments::band_order(std::string name, std::int64_t down, std::int64_t height,
                                        std::int64_t across) {
  if (!declare("BandOrder", name)) return name;
  for (const std::int64_t divisor :
       {height * across, height, std::max<std::int64_t>(down % height, 1)}) {
    append_divider(int32, divisor);
  }
  append(static_cast<std::int32_t>(down / height));
  return name;
}

void KernelArguments::align(bool for_tma) {
  bytes_.resize(round_up(std::ssize(bytes_), for_tma ? TensorMap::bytes : 8));
}

void KernelArguments::append_map(Address address, TensorMap map, bool for_tma) {
  align(for_tma);
  map.position = static_cast<int>(bytes_.size());
  patches_.push_back({map.position, address.slot});
  append(address.offset);
  if (for_tma) {
    tensor_maps_.push_back(std::move(map));
    return align(for_tma);
  }
  for (const std::int64_t stride : map.strides) append(stride);
  for (const std::int64_t length : {map.lengths[1], map.lengths[0] * map.element_bytes})
    append(static_cast<std::uint32_t>(length));
}

std::string KernelArguments::tiled(std::string name, Address address, const TensorMap& map,
                                   std::int64_t inner_batch, bool for_tma) {
  const bool ragged = map.lengths[0] * map.element_bytes % vector_bytes != 0;
  if (!declare(for_tma ? "TmaTiled" : fmt::format("Tiled<Strided<{}>>", ragged), name)) return name;
  append_map(address, map, for_tma);
  append_divider(int32, inner_batch);
  for (const int axis : {2, 3}) append(static_cast<std::int32_t>(map.lengths[axis] - 1));
  align(for_tma);
  return name;
}

std::string KernelArguments::im2col(std::string name, Address address, TensorMap map,
                                    const std::vector<Slide>& slides, std::int64_t tap_columns,
                                    bool flipped, bool for_tma) {
  const std::string_view type = for_tma ? "TensorMap" : "Strided<false>";
  if (!declare(fmt::format("Im2col<{}, {}>", type, slides.size()), name)) return name;
  std::int64_t columns = tap_columns, images = map.lengths[1];
  for (const Slide& slide : slides | std::views::reverse) {
    map.im2col.push_back({static_cast<int>(slide.inputs), static_cast<int>(-slide.before),
                          static_cast<int>(slide.overhang()), static_cast<int>(slide.stride)});
    columns *= slide.taps;
    images /= slide.inputs;
  }
  append_map(address, std::move(map), for_tma);
  append_divider(int32, tap_columns);
  for (const std::int64_t number : {flipped ? columns / tap_columns - 1 : 0, columns, images})
    append(static_cast<std::int32_t>(number));
  for (const Slide& slide : slides | std::views::reverse) {
    for (const std::int64_t divisor : {slide.outputs, slide.taps}) append_divider(int32, divisor);
    for (const std::int64_t number : {slide.inputs, slide.stride, slide.dilation, slide.before})
      append(static_cast<std::int32_t>(number));
  }
  align(for_tma);
  return name;
}

std::string KernelArguments::nested(std::string_view type, std::string name,
                                    const KernelArguments& inner) {
  if (!declare(type, name)) return name;
  align(false);
  for (const auto& [position, slot] : inner.patches_)
    patches_.push_back({static_cast<int>(bytes_.size()) + position, slot});
  bytes_.insert(bytes_.end(), inner.bytes_.begin(), inner.bytes_.end());
  align(false);
  return name;
}

void KernelArguments::fill(KernelCall& call) const {
  call.arguments = bytes_;
  const int alignment = tensor_maps_.empty() ? 8 : TensorMap::bytes;  // there is always a pointer
  call.arguments.resize(round_up(std::ssize(bytes_), alignment));
  call.tensor_maps = tensor_maps_;
  call.patches = patches_;
}

}  // namespace warpfuse
