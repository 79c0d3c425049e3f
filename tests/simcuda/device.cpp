// A CUDA device without a GPU: tensors really have the CUDA dispatch key, and CPU kernels compute on them.
// Load it before `import torch`, which asks for the CUDA hooks only once.
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>
#include <set>

using namespace c10;
using at::Tensor;

namespace {

constexpr DeviceIndex DEVICE_COUNT = 8;
thread_local DeviceIndex current_index = 0;
std::atomic<int64_t> launches{0}, allocated_bytes{0}, peak_bytes{0}, pinned_bytes{0}, peak_pinned_bytes{0};

// Tells Python of a wait or a copy, with its size in bytes.
void (*report)(const char*, int64_t) = nullptr;

// ---- Devices and streams. All work is done at once, so there is nothing to order. ----

struct Guard final : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Device getDevice() const override { return Device(kCUDA, current_index); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_index = device.index();
  }
  Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override { report("synchronize", 0); }
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

// ---- Device memory: host memory that is labelled with a device, and counted. ----

struct Allocation {
  DataPtr data;
  int64_t bytes;
};

void free_allocation(void* context) {
  auto* allocation = static_cast<Allocation*>(context);
  allocated_bytes -= allocation->bytes;
  delete allocation;
}

DataPtr label_as_device(DataPtr data, int64_t bytes, DeviceIndex index) {
  peak_bytes = std::max<int64_t>(peak_bytes, allocated_bytes += bytes);
  void* address = data.get();
  return {address, new Allocation{std::move(data), bytes}, free_allocation, Device(kCUDA, index)};
}

struct DeviceMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    return label_as_device(GetCPUAllocator()->allocate(bytes), bytes, current_index);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} device_memory;

// ---- Pinned memory. torch's allocator rounds each request up to a power of two; cudaHostRegister doesn't. ----

struct PinnedRange {
  size_t bytes, held_bytes;
};
std::mutex pinned_mutex;
auto& pinned_ranges = *new std::map<const char*, PinnedRange>;  // never destroyed: tensors outlive static objects

void pin(const void* address, size_t bytes, size_t held_bytes) {
  std::lock_guard lock(pinned_mutex);
  pinned_ranges[static_cast<const char*>(address)] = {bytes, held_bytes};
  peak_pinned_bytes = std::max<int64_t>(peak_pinned_bytes, pinned_bytes += held_bytes);
}

void unpin(const void* address) {
  std::lock_guard lock(pinned_mutex);
  pinned_bytes -= pinned_ranges.extract(static_cast<const char*>(address)).mapped().held_bytes;
}

bool is_pinned(const void* address) {
  std::lock_guard lock(pinned_mutex);
  auto after = pinned_ranges.upper_bound(static_cast<const char*>(address));
  if (after == pinned_ranges.begin()) return false;
  auto& [start, range] = *std::prev(after);
  return static_cast<const char*>(address) <= start + range.bytes;
}

struct PinnedMemory final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* address = aligned_alloc(64, bytes / 64 * 64 + 64);
    pin(address, bytes, std::bit_ceil(bytes));
    auto release = [](void* address) {
      unpin(address);
      free(address);
    };
    return {address, address, release, Device(kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_memory;

// ---- Running a CPU kernel on device tensors. ----

Tensor view_of(const Storage& storage, const Tensor& like, DispatchKey key) {
  auto tensor = at::detail::make_tensor<TensorImpl>(Storage(storage), DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  return tensor;
}

// The same bytes, which keep `storage` alive.
DataPtr borrow(const Storage& storage) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return DataPtr(storage.mutable_data(), new Storage(storage), release, Device(kCPU));
}

template <class Function>
IValue map_values(const IValue& value, Function function) {
  if (!value.isList()) return function(value);
  impl::GenericList list(value.toList().elementType());
  for (const auto& each : value.toListRef()) list.push_back(map_values(each, function));
  return list;
}

// One call's arguments as host tensors, and its results as device tensors again. Nothing is copied.
struct Call {
  std::vector<std::pair<Storage, Storage>> storages;  // each on the device, and on the host
  std::vector<std::pair<Tensor, Tensor>> tensors;
  std::optional<DeviceIndex> index;
  bool has_several_devices = false, has_host_tensor = false, has_generator = false;

  void note_device(Device device) {
    DeviceIndex seen = device.has_index() ? device.index() : current_index;
    has_several_devices |= index && *index != seen;
    index = seen;
  }

  Storage to_host(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (device.is_alias_of(storage)) return host;
    Storage host(Storage::use_byte_size_t(), storage.nbytes(), borrow(storage), GetCPUAllocator(), true);
    return storages.emplace_back(storage, host).second;
  }

  Tensor to_host(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    if (!tensor.is_cuda()) {
      has_host_tensor |= tensor.dim() > 0;
      return tensor;
    }
    note_device(tensor.device());
    for (auto& [device, host] : tensors)
      if (device.is_same(tensor)) return host;
    TORCH_CHECK(!tensor.numel() || tensor.storage().nbytes(), "illegal memory access: a CUDA tensor's storage was freed");
    return tensors.emplace_back(tensor, view_of(to_host(tensor.storage()), tensor, DispatchKey::CPU)).second;
  }

  Storage to_device(const Storage& storage) {
    for (auto& [device, host] : storages)
      if (host.is_alias_of(storage)) return device;
    DataPtr data = label_as_device(borrow(storage), storage.nbytes(), index.value_or(current_index));
    Storage device(Storage::use_byte_size_t(), storage.nbytes(), std::move(data), &device_memory, true);
    return storages.emplace_back(device, storage).first;
  }

  Tensor to_device(const Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    for (auto& [device, host] : tensors)
      if (host.is_same(tensor)) return device;
    return view_of(to_device(tensor.storage()), tensor, DispatchKey::CUDA);
  }

  IValue argument_to_host(const IValue& argument) {
    return map_values(argument, [&](const IValue& value) -> IValue {
      has_generator |= value.isGenerator();
      if (value.isDevice() && value.toDevice().is_cuda()) {
        note_device(value.toDevice());
        return Device(kCPU);
      }
      if (value.isStorage() && value.toStorage().device().is_cuda()) return to_host(value.toStorage());
      return value.isTensor() ? IValue(to_host(value.toTensor())) : value;
    });
  }

  IValue result_to_device(const IValue& result) {
    return map_values(result, [&](const IValue& value) -> IValue {
      return value.isTensor() ? IValue(to_device(value.toTensor())) : value;
    });
  }

  // A kernel may have resized its output, or pointed it elsewhere.
  void write_back() {
    for (auto& [device, host] : storages) {
      if (device.data() == host.data()) continue;
      device.set_nbytes(host.nbytes());
      DataPtr owned = host.set_data_ptr(DataPtr(host.mutable_data(), Device(kCPU)));
      device.set_data_ptr_noswap(label_as_device(std::move(owned), host.nbytes(), device.device().index()));
    }
    for (auto& [device, host] : tensors) {
      TensorImpl* target = device.unsafeGetTensorImpl();
      Storage storage = to_device(host.storage());
      if (!storage.is_alias_of(device.storage())) target->set_storage_keep_dtype(storage);
      bool same_shape = device.sizes() == host.sizes() && device.strides() == host.strides();
      if (!same_shape || device.storage_offset() != host.storage_offset())
        target->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }
};

const std::set<std::string> LAUNCH_NOTHING = {
    "_reshape_alias", "as_strided", "empty",           "empty_strided", "is_set_to", "resize_",
    "set_",           "unfold",     "view_as_complex", "view_as_real",  "view"};
// The host needs their result, or its size.
const std::set<std::string> WAIT_FOR_DEVICE = {
    "_local_scalar_dense", "_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_consecutive", "unique_dim"};

void report_copy(const Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cpu() == from.is_cpu() || !to.numel() || from.is_meta()) return;
  if (to.is_cpu())
    report(non_blocking && is_pinned(to.const_data_ptr()) ? "D2H async" : "D2H blocking", to.nbytes());
  else if (non_blocking)
    report(is_pinned(from.const_data_ptr()) ? "H2D async" : "H2D pageable", to.nbytes());
  else
    report("H2D blocking", to.nbytes());
}

void report_indices(const Tensor& indexed, const IValue& indices) {
  TORCH_CHECK(indexed.is_cuda(), "indices should be either on cpu or on the same device as the indexed tensor (cpu)");
  for (const auto& each : indices.toListRef()) {
    if (!each.isTensor() || !each.toTensor().defined()) continue;
    if (each.toTensor().is_cpu())
      report("H2D blocking", each.toTensor().nbytes());
    else if (each.toTensor().scalar_type() == kBool)
      report("mask index", 0);
  }
}

struct Kernel final : OperatorKernel {
  std::string name;
  SafeKernelFunction on_host;
  Kernel(std::string name, SafeKernelFunction on_host) : name(std::move(name)), on_host(std::move(on_host)) {}

  void operator()(const OperatorHandle& op, DispatchKeySet, Stack* stack) {
    size_t first = stack->size() - op.schema().arguments().size();
    auto argument = [&](size_t n) -> IValue& { return (*stack)[first + n]; };
    bool copies = name == "copy_" || name == "_foreach_copy_";
    bool indexes = name == "index" || name == "_index_put_impl_";
    std::optional<IValue> host_result;
    if (name == "copy_") {
      report_copy(argument(0).toTensor(), argument(1).toTensor(), argument(2).toBool());
      if (argument(0).toTensor().is_cpu()) host_result = argument(0);
    } else if (indexes) {
      report_indices(argument(0).toTensor(), argument(1));
    } else if (WAIT_FOR_DEVICE.count(name) || (name == "repeat_interleave" && argument(1).isNone())) {
      report(name.c_str(), 0);
    }

    Call call;
    for (size_t n = first; n < stack->size(); n++) (*stack)[n] = call.argument_to_host((*stack)[n]);
    bool mixes_devices = call.has_several_devices || (call.has_host_tensor && !indexes);
    TORCH_CHECK(copies || !mixes_devices, "Expected all tensors to be on the same device (in ", op.operator_name(), ")");
    TORCH_CHECK(!call.has_generator, "Expected a 'cuda' device type for generator but found 'cpu'");
    launches += !LAUNCH_NOTHING.count(name);
    on_host.callBoxed(op, DispatchKeySet(DispatchKey::CPU), stack);
    call.write_back();
    for (size_t n = first; n < stack->size(); n++)
      (*stack)[n] = host_result ? *host_result : call.result_to_device((*stack)[n]);
  }
};

// "DispatchStub: missing kernel for cuda" means that an operator has to be named here.
bool needs_kernel(const OperatorHandle& op, const std::string& name) {
  if (name == "copy_" || name == "convolution_backward" || name.starts_with("_foreach_")) return true;
  // A CUDA build of torch has kernels of its own for some that are composite on a CPU.
  bool on_cuda = op.hasKernelForDispatchKey(DispatchKey::CUDA) && op.hasComputedKernelForDispatchKey(DispatchKey::CPU);
  return on_cuda || op.hasKernelForDispatchKey(DispatchKey::CPU);
}

void register_kernels(const std::string& space) {
  auto& library = *new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  for (const auto& each : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(each);
    if (!op || !each.name.starts_with(space + "::")) continue;
    std::string name = each.name.substr(space.size() + 2);
    // A collective keeps its CUDA kernel, so that a group without a backend for CPUs takes it, as NCCL's would.
    DispatchKey key = space == "c10d" ? DispatchKey::CUDA : DispatchKey::CPU;
    if (space == "c10d" ? !op->hasKernelForDispatchKey(key) : !needs_kernel(*op, name)) continue;
    auto kernel = std::make_unique<Kernel>(name, op->getComputedKernelForDispatchKey(key));
    std::string overload = name + (each.overload_name.empty() ? "" : "." + each.overload_name);
    library.impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
  }
}

}  // namespace

namespace at {
struct SimulatedHooks final : CUDAHooksInterface {
  SimulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  DeviceIndex current_device() const override { return current_index; }
  DeviceIndex getCurrentDevice() const override { return current_index; }
  bool isPinnedPtr(const void* address) const override { return ::is_pinned(address); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
};
// Preferred, so that it also wins over the hooks of a CUDA build.
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, SimulatedHooks);
}  // namespace at

// ---- What Python calls. ----

extern "C" {
int64_t sim_launches() { return launches; }
int64_t sim_allocated_bytes() { return allocated_bytes; }
int64_t sim_peak_bytes() { return peak_bytes; }
int64_t sim_pinned_bytes() { return pinned_bytes; }
int64_t sim_peak_pinned_bytes() { return peak_pinned_bytes; }

void sim_count_launch() { launches++; }

void sim_reset_peaks() {
  peak_bytes = allocated_bytes.load();
  peak_pinned_bytes = pinned_bytes.load();
}

// A negative index changes nothing.
int sim_exchange_device(int index) { return index < 0 ? current_index : std::exchange(current_index, index); }

void sim_host_register(void* address, size_t bytes) { pin(address, bytes, bytes); }
void sim_host_unregister(void* address) { unpin(address); }

// New bytes read as NaN, so that weights that FSDP has freed and not gathered again show.
void sim_resize(StorageImpl* storage, size_t bytes) {
  DataPtr data = GetCPUAllocator()->allocate(bytes);
  if (bytes) std::memset(data.get(), 0xff, bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(label_as_device(std::move(data), bytes, storage->device().index()));
  storage->set_nbytes(bytes);
}

// After `import torch`, when all operators are known.
void sim_install(void (*callback)(const char*, int64_t)) {
  report = callback;
  impl::DeviceGuardImplRegistrar registrar(kCUDA, new Guard);  // again: a CUDA build has replaced it since
  SetAllocator(kCUDA, &device_memory);
  auto& library = *new torch::Library(torch::Library::FRAGMENT, "sim", std::nullopt, __FILE__, __LINE__);
  library.def("host", [](const Tensor& tensor) { return Call().to_host(tensor); });
  library.def("device", [](const Tensor& tensor) { return Call().to_device(tensor); });
  register_kernels("aten");
  register_kernels("c10d");
}
}
