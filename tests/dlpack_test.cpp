#include <dlpack/dlpack.h>

#include <array>

#include "support/harness.hpp"

namespace warpfuse::test {
namespace {

using testing::ElementsAre;

/// A producer of [[2, 1, 0], [5, 4, 3]], which counts how often it is released.
class DLPack : public testing::Test {
 protected:
  template <class Managed>
  Managed managed() {
    Managed result{.dl_tensor = plain};
    result.manager_ctx = &releases;
    result.deleter = [](Managed* self) { ++*static_cast<int*>(self->manager_ctx); };
    if constexpr (requires { result.version; }) result.version = {1, 0};
    return result;
  }

  std::array<float, 6> values = {0, 1, 2, 3, 4, 5};
  std::array<std::int64_t, 2> shape = {2, 3};
  std::array<std::int64_t, 2> strides = {3, -1};
  DLTensor plain{.data = values.data(),
                 .device = {kDLCPU, 0},
                 .ndim = 2,
                 .dtype = {kDLFloat, 32, 1},
                 .shape = shape.data(),
                 .strides = strides.data(),
                 .byte_offset = 2 * sizeof(float)};
  int releases = 0;
};

TEST_F(DLPack, APlainTensorSharesItsMemoryButNotItsShape) {
  const auto owner = std::make_shared<int>();
  const Tensor x = from_dlpack(plain, owner);
  shape = strides = {0, 0};
  EXPECT_EQ(x.owner(), owner);
  EXPECT_THAT(x.to_vector(), ElementsAre(2, 1, 0, 5, 4, 3));
  jit([](Expr y) { return y * 2; })(x, out(x));
  EXPECT_THAT(values, ElementsAre(0, 2, 4, 6, 8, 10));
}

TEST_F(DLPack, StridesShapeAndDataMayBeNull) {
  plain.strides = nullptr;
  plain.byte_offset = 0;
  EXPECT_THAT(from_dlpack(plain).strides(), ElementsAre(3, 1));
  DLTensor scalar = plain;
  scalar.ndim = 0;
  scalar.shape = nullptr;
  EXPECT_THAT(from_dlpack(scalar).to_vector(), ElementsAre(0));
  plain.data = nullptr;
  shape[0] = 0;
  EXPECT_EQ(from_dlpack(plain).size(), 0);
}

TEST_F(DLPack, AManagedTensorIsReleasedWithItsLastView) {
  auto legacy = managed<DLManagedTensor>();
  auto versioned = managed<DLManagedTensorVersioned>();
  std::vector<Tensor> rows = {from_dlpack(&legacy).view({3}, {-1}),
                              from_dlpack(&versioned).view({3}, {-1}, 3)};
  EXPECT_THAT(rows[0].to_vector(), ElementsAre(2, 1, 0));
  EXPECT_THAT(rows[1].to_vector(), ElementsAre(5, 4, 3));
  EXPECT_EQ(releases, 0);
  rows.clear();
  EXPECT_EQ(releases, 2);
  legacy.deleter = nullptr;
  EXPECT_EQ(from_dlpack(&legacy).size(), 6);
}

TEST_F(DLPack, AReadOnlyTensorIsNeverWritten) {
  auto versioned = managed<DLManagedTensorVersioned>();
  EXPECT_FALSE(from_dlpack(&versioned).read_only());
  versioned.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  const Tensor x = from_dlpack(&versioned);
  EXPECT_THAT([&] { jit([](Expr y) { return -y; })(x, out(x)); }, raises("read-only"));
}

TEST_F(DLPack, TypesAndDevicesHaveTheHeadersNumbers) {
  const std::vector<std::pair<DLDataTypeCode, DType>> types = {
      {kDLBool, bool_},    {kDLInt, int8},       {kDLUInt, uint8},
      {kDLInt, int32},     {kDLInt, int64},      {kDLFloat8_e4m3fn, float8_e4m3fn},
      {kDLFloat, float16}, {kDLFloat, float32},  {kDLFloat8_e5m2, float8_e5m2},
      {kDLFloat, float64}, {kDLBfloat, bfloat16}};
  for (const auto& [code, dtype] : types) {
    plain.dtype = {std::uint8_t(code), std::uint8_t(8 * itemsize(dtype)), 1};
    EXPECT_EQ(from_dlpack(plain).dtype(), dtype);
  }
  for (const DLDeviceType type : {kDLCPU, kDLCUDAHost, kDLCUDA, kDLCUDAManaged}) {
    plain.device = {type, 3};
    const bool on_host = type == kDLCPU || type == kDLCUDAHost;
    EXPECT_EQ(from_dlpack(plain).location(), on_host ? Location::cpu() : Location::cuda(3));
  }
}

TEST_F(DLPack, WhatIsRefusedIsStillReleasedOnce) {
  using Managed = DLManagedTensorVersioned;
  const std::vector<std::pair<std::string, void (*)(Managed&)>> faults = {
      {"DLPack 2", [](Managed& m) { m.version.major = 2; }},
      {"complex64", [](Managed& m) { m.dl_tensor.dtype = {kDLComplex, 64, 1}; }},
      {"uint16", [](Managed& m) { m.dl_tensor.dtype = {kDLUInt, 16, 1}; }},
      {"vectors of 4", [](Managed& m) { m.dl_tensor.dtype.lanes = 4; }},
      {"device type 10", [](Managed& m) { m.dl_tensor.device.device_type = kDLROCM; }},
      {"cuda:-1", [](Managed& m) { m.dl_tensor.device = {kDLCUDA, -1}; }},
      {"17 axes", [](Managed& m) { m.dl_tensor.ndim = 17; }},
      {"-1 axes", [](Managed& m) { m.dl_tensor.ndim = -1; }},
      {"null shape", [](Managed& m) { m.dl_tensor.shape = nullptr; }},
      {"null address", [](Managed& m) { m.dl_tensor.data = nullptr; }},
  };
  for (const auto& [message, spoil] : faults) {
    auto tensor = managed<Managed>();
    spoil(tensor);
    releases = 0;
    EXPECT_THAT([&] { from_dlpack(&tensor); }, raises(message));
    EXPECT_EQ(releases, 1) << message;
  }
  EXPECT_THAT([] { from_dlpack(static_cast<Managed*>(nullptr)); }, raises("null"));
}

}  // namespace
}  // namespace warpfuse::test
