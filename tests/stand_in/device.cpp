// A device called "standin": host memory with a limit, and the CPU's kernels. It refuses mixed
// devices, has its own autograd threads, and counts what would make a host wait for a GPU.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <map>
#include <mutex>

extern "C" {
std::atomic<int64_t> waits, pageable_copies, bytes_to_host, allocated, peak, limit = INT64_MAX;
}

namespace {
using at::Tensor;
using std::optional;
constexpr auto kDevice = c10::DeviceType::PrivateUse1;
thread_local c10::DeviceIndex current = 0;
thread_local int inside_kernel = 0;

struct Blocks {
  std::mutex mutex;
  std::map<const char*, size_t> sizes;
  void* take(size_t size) {
    std::lock_guard guard(mutex);
    auto* data = static_cast<char*>(std::aligned_alloc(64, size / 64 * 64 + 64));
    sizes[data] = size;
    return data;
  }
  size_t give_back(void* data) {
    std::lock_guard guard(mutex);
    size_t size = sizes.extract(static_cast<char*>(data)).mapped();
    std::free(data);
    return size;
  }
  bool holds(const void* data) {
    std::lock_guard guard(mutex);
    auto after = sizes.upper_bound(static_cast<const char*>(data));
    return after != sizes.begin() && (--after, data <= after->first + after->second);
  }
};
Blocks& device_blocks = *new Blocks;
Blocks& pinned_blocks = *new Blocks;

struct DeviceAllocator : at::Allocator {
  at::DataPtr allocate(size_t size) override {
    TORCH_CHECK_WITH(OutOfMemoryError, allocated + int64_t(size) <= limit, "standin out of memory.");
    peak = std::max<int64_t>(peak, allocated += size);
    void* data = device_blocks.take(size);
    return {data, data, [](void* x) { allocated -= device_blocks.give_back(x); }, {kDevice, current}};
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} device_allocator;
REGISTER_ALLOCATOR(kDevice, &device_allocator);

struct PinnedAllocator : DeviceAllocator {
  at::DataPtr allocate(size_t size) override {
    void* data = pinned_blocks.take(size);
    return {data, data, [](void* x) { pinned_blocks.give_back(x); }, at::kCPU};
  }
} pinned_allocator;

struct Guard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kDevice; }
  c10::Device getDevice() const override { return {kDevice, current}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device x) const noexcept override { if (x.has_index()) current = x.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  c10::Stream getStream(c10::Device x) const override { return c10::Stream(c10::Stream::DEFAULT, x); }
  c10::Stream getDefaultStream(c10::Device x) const override { return getStream(x); }
  c10::Stream getStreamFromGlobalPool(c10::Device x, bool) const override { return getStream(x); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  c10::DeviceIndex deviceCount() const noexcept override { return 2; }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(c10::DeviceIndex) const override { waits++; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned_blocks.holds(data); }
  at::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

Tensor on_host(const Tensor& x) {
  if (!x.defined() || x.is_cpu()) return x;
  return at::from_blob(x.data_ptr(), x.sizes(), x.strides(), at::TensorOptions(x.dtype()));
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::DeviceGuard guard(device.value_or(kDevice));
  return at::detail::empty_strided_generic(size, stride, &device_allocator,
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype));
}

Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
             optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(kDevice));
  return at::detail::empty_generic(size, &device_allocator,
      c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(dtype), format);
}

const Tensor& resize_on_device(const Tensor& x, at::IntArrayRef size, optional<at::MemoryFormat>) {
  if (x.sizes() == size) return x;
  c10::DeviceGuard guard(x.device());
  x.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t needed = (x.storage_offset() + x.numel()) * x.element_size();
  if (auto* storage = x.storage().unsafeGetStorageImpl(); needed > storage->nbytes()) {
    auto larger = device_allocator.allocate(needed);
    memcpy(larger.get(), storage->data(), storage->nbytes());
    storage->set_data_ptr_noswap(std::move(larger));
    storage->set_nbytes(needed);
  }
  return x;
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  if (!inside_kernel && from.numel() && from.is_cpu() != to.is_cpu()) {
    waits += !non_blocking;
    if (to.is_cpu()) bytes_to_host += to.nbytes();
    pageable_copies += from.is_cpu() && from.dim() && !pinned_blocks.holds(from.data_ptr());
  }
  if (to.numel()) on_host(to).copy_(on_host(from));
  return to;
}

Tensor copy_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, to.is_cpu() ? to.resize_(from.sizes()) : resize_on_device(to, from.sizes(), std::nullopt), true);
}

// Its schema does not say that it writes to the running statistics.
std::tuple<Tensor, Tensor, Tensor> batch_norm(const Tensor& x, const optional<Tensor>& weight,
    const optional<Tensor>& bias, const optional<Tensor>& mean, const optional<Tensor>& variance,
    bool training, double momentum, double eps) {
  auto host = [](const optional<Tensor>& own) { return on_host(own.value_or(Tensor())); };
  auto [a, b, c] = at::native_batch_norm(on_host(x), host(weight), host(bias), host(mean),
                                         host(variance), training, momentum, eps);
  inside_kernel++;
  std::shared_ptr<void> leave(nullptr, [](void*) { inside_kernel--; });
  return {a.to(x.device()), b.to(x.device()), c.to(x.device())};
}

void on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& name = op.schema().name();
  bool takes_indices = name.find("index") != std::string::npos, has_host_tensor = false, has_mask = false;
  for (const auto& argument : torch::jit::last(stack, op.schema().arguments().size())) {
    for (const auto& x : argument.isList() ? argument.toListRef() : c10::ArrayRef(argument)) {
      if (!x.isTensor() || !x.toTensor().defined()) continue;
      has_host_tensor |= x.toTensor().is_cpu() && x.toTensor().dim();
      has_mask |= argument.isList() && x.toTensor().scalar_type() == at::kBool;
    }
  }
  TORCH_CHECK(!has_host_tensor || takes_indices, "Expected all tensors to be on the same device, in ", name);
  // The host has to learn the result, or its size; or it has to send indices first.
  for (const char* part : {"_local_scalar_dense", "nonzero", "masked_select", "unique", "equal"})
    waits += !inside_kernel && name.find(part) != std::string::npos;
  waits += !inside_kernel && takes_indices && (has_host_tensor || has_mask);
  inside_kernel++;
  std::shared_ptr<void> leave(nullptr, [](void*) { inside_kernel--; });
  at::native::cpu_fallback(op, stack);
}
}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&on_cpu>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_on_device);
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  m.impl("set_.source_Storage_storage_offset", at::native::set_storage_cpu_);
  m.impl("native_batch_norm", batch_norm);
  // Their generic forms would not give the CPU's very bits.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "mse_loss"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&on_cpu>());
}
