#include "warpfuse/dlpack.hpp"

#include <string_view>

#include "support.hpp"

namespace warpfuse::detail {
namespace {

// The numbers that DLPack gives its kinds of element and device. The dlpack.h of many systems is
// older than some of them.
enum class TypeCode {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  bfloat = 4,
  complex = 5,
  boolean = 6,
  e4m3fn = 10,
  e5m2 = 12,
};
enum class DeviceCode { cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13 };

}  // namespace

void check_dlpack_version(std::uint32_t major) {
  if (major != 1) fail("an array came as DLPack {}, and Warpfuse speaks DLPack 1", major);
}

std::size_t dlpack_rank(int ndim, const std::int64_t* shape) {
  if (ndim < 0 || ndim > max_rank)
    fail("an array has {} axes, and the limit is {}", ndim, max_rank);
  if (ndim > 0 && shape == nullptr) fail("an array has {} axes, but a null shape", ndim);
  return ndim;
}

DType dlpack_dtype(int code, int bits, int lanes) {
  using enum TypeCode;
  static constexpr std::pair<TypeCode, DType> types[] = {
      {ieee_float, float32},  {bfloat, bfloat16},        {ieee_float, float16},
      {ieee_float, float64},  {signed_integer, int64},   {signed_integer, int32},
      {signed_integer, int8}, {unsigned_integer, uint8}, {boolean, bool_},
      {e5m2, float8_e5m2},    {e4m3fn, float8_e4m3fn}};
  if (lanes != 1) fail("arrays whose elements are vectors of {} are not supported", lanes);
  const auto given = static_cast<TypeCode>(code);
  for (const auto& [known, dtype] : types) {
    if (given == known && bits == 8 * itemsize(dtype)) return dtype;
  }
  const std::string_view kind = given == signed_integer     ? "int"
                                : given == unsigned_integer ? "uint"
                                : given == complex          ? "complex"
                                                            : "this kind of float";
  fail("arrays of {}{} are not supported", kind, bits);
}

Location dlpack_location(int device_type, int device_id) {
  const auto given = static_cast<DeviceCode>(device_type);
  if (given == DeviceCode::cpu || given == DeviceCode::cuda_host) return Location::cpu();
  if (given != DeviceCode::cuda && given != DeviceCode::cuda_managed) {
    fail("arrays must be on the CPU or a CUDA device, not on DLPack device type {}", device_type);
  }
  if (device_id < 0) fail("an array claims to lie on cuda:{}", device_id);
  return Location::cuda(device_id);
}

Tensor wrap(const ArrayView& array, std::shared_ptr<void> owner) {
  const auto at = [&](auto* data) {
    return Tensor::wrap(data, {array.shape.begin(), array.shape.end()}, array.dtype,
                        *array.location, {array.strides.begin(), array.strides.end()},
                        std::move(owner));
  };
  return array.read_only ? at(static_cast<const void*>(array.data)) : at(array.data);
}

}  // namespace warpfuse::detail
