// Gives a CPU build of torch "cuda" or "mps" devices: host memory, CPU kernels, and autograd's real device threads.
// Kernels run at once. What is left of a GPU's asynchrony is that a non-blocking copy arrives only after a wait.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Generator.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/ops/set_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/library.h>

#include <set>

using at::Tensor;
using namespace c10;

namespace {

DeviceType type = kCUDA;
DispatchKey key = DispatchKey::CUDA;
DeviceIndex count = 0;
thread_local DeviceIndex current = 0;
std::vector<at::Generator> generators;
std::atomic<long> kernels{0};
void (*on_wait)(const char* what) = nullptr;  // Called wherever a real GPU would make the host wait.

Device here() { return Device(type, current); }
bool is_simulated(const Tensor& tensor) { return tensor.device().type() == type; }

// Devices and streams

struct Guard final : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return ::type; }
  DeviceIndex deviceCount() const noexcept override { return count; }
  Device getDevice() const override { return here(); }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device previous = here();
    setDevice(device);
    return previous;
  }
  Stream getStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void synchronizeStream(const Stream&) const override {}
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return count; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
};
struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
};
struct MpsHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
};

// Memory

struct DeviceAllocator final : Allocator {
  DataPtr allocate(size_t bytes) override {
    void* memory = aligned_alloc(64, bytes / 64 * 64 + 64);
    return {memory, memory, free, here()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} allocator;

DataPtr borrow(const Storage& storage, Device device) {
  auto release = [](void* owner) { delete static_cast<Storage*>(owner); };
  return {storage.mutable_data(), new Storage(storage), release, device};
}

void take_layout(const Tensor& tensor, const Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
}

void check_type(ScalarType dtype) {
  TORCH_CHECK_TYPE(type != kMPS || dtype != kDouble, "The MPS framework doesn't support float64.");
}

// The same memory, as a tensor on another device.
Tensor relabel(const Tensor& tensor, Device device) {
  if (!device.is_cpu()) check_type(tensor.scalar_type());
  Allocator* owner = device.is_cpu() ? GetCPUAllocator() : &allocator;
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), borrow(tensor.storage(), device), owner, true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : key);
  Tensor result = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  take_layout(result, tensor);
  return result;
}

Tensor host(const Tensor& tensor) { return is_simulated(tensor) ? relabel(tensor, kCPU) : tensor; }

// Copies

std::mutex in_flight_lock;
std::vector<std::pair<Tensor, Tensor>> in_flight;  // Where each non-blocking copy goes, and its values.

void land_copies() {
  std::lock_guard lock(in_flight_lock);
  InferenceMode any_tensor;
  for (auto& [to, values] : in_flight) to.copy_(values);
  in_flight.clear();
}

void wait(const char* what) {
  on_wait(what);
  land_copies();
}

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  at::AutoDispatchBelowADInplaceOrView below;
  kernels++;
  if (is_simulated(to) != is_simulated(from) && !non_blocking && to.numel()) {
    wait(is_simulated(to) ? "copy to the GPU" : "copy to the host");
  }
  if (!is_simulated(to) && non_blocking) {
    std::lock_guard lock(in_flight_lock);
    in_flight.emplace_back(relabel(to, kCPU), host(from).clone());
    to.fill_(101);  // What code sees that reads too early.
  } else {
    host(to).copy_(host(from));
  }
  return to;
}

Tensor empty(IntArrayRef size, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format) {
  check_type(dtype_or_default(dtype));
  DeviceGuard guard(device.value_or(here()));
  return at::detail::empty_generic(size, &allocator, DispatchKeySet(key), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>) {
  check_type(dtype_or_default(dtype));
  DeviceGuard guard(device.value_or(here()));
  return at::detail::empty_strided_generic(size, stride, &allocator, DispatchKeySet(key), dtype_or_default(dtype));
}

Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  stride.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, stride);
  return tensor;
}

// Every other operation runs its CPU kernel on the same memory.

const std::set<std::string> reads_a_result = {
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",   "aten::equal",
    "aten::masked_select",       "aten::nonzero",  "aten::unique_dim", "aten::unique_consecutive"};

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  impl::GenericList list(value.toList().elementType());
  for (const auto& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

struct Operand {
  Tensor on_device;
  Tensor on_host;
  const void* memory;

  // After resize_ and out=.
  void follow_host() const {
    if (on_host.storage().data() != memory) {
      on_device.storage().set_data_ptr_noswap(borrow(on_host.storage(), on_device.device()));
      on_device.storage().set_nbytes(on_host.storage().nbytes());
    }
    if (on_host.sizes() != on_device.sizes() || on_host.strides() != on_device.strides()) {
      take_layout(on_device, on_host);
    }
  }
};

struct Call {
  std::string name;
  std::vector<Operand> operands;
  std::optional<Device> device;
  bool has_cpu_operand = false;
  bool waits = false;
  bool is_view = false;

  Tensor lower(const Tensor& tensor) {
    if (!is_simulated(tensor)) {
      has_cpu_operand |= tensor.dim() > 0;
      return tensor;
    }
    TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                *device, " and ", tensor.device(), " in ", name);
    device = tensor.device();
    waits |= name == "aten::index" && tensor.scalar_type() == kBool;
    operands.push_back({tensor, host(tensor), tensor.storage().data()});
    return operands.back().on_host;
  }

  Tensor lift(const Tensor& result) {
    for (const auto& operand : operands) {
      if (operand.on_host.is_same(result)) return operand.on_device;
    }
    for (const auto& operand : operands) {
      if (!operand.on_host.is_alias_of(result)) continue;
      is_view = true;
      const Tensor& base = operand.on_device;
      Tensor view =
          at::detail::make_tensor<TensorImpl>(TensorImpl::VIEW, Storage(base.storage()), base.key_set(), result.dtype());
      take_layout(view, result);
      return view;
    }
    return relabel(result, *device);
  }
};

void run_on_host(const OperatorHandle& op, torch::jit::Stack* stack) {
  const FunctionSchema& schema = op.schema();
  Call call{schema.name()};
  auto arguments = stack->end() - schema.arguments().size();
  for (auto argument = arguments; argument != stack->end(); ++argument) {
    if (argument->isDevice()) {
      call.device = argument->toDevice().has_index() ? argument->toDevice() : here();
      *argument = Device(kCPU);
    } else {
      *argument = map_tensors(*argument, [&](const Tensor& tensor) { return call.lower(tensor); });
    }
  }
  if (auto place = schema.argumentIndexWithName("generator"); place && arguments[*place].isNone()) {
    arguments[*place] = generators[call.device->index()];
  }
  bool takes_cpu_indices = call.name.find("index") != std::string::npos;
  TORCH_CHECK(!call.has_cpu_operand || takes_cpu_indices, "Expected all tensors to be on the same device, but found ",
              *call.device, " and cpu in ", call.name);
  if (call.waits || reads_a_result.count(call.name)) wait(call.name.c_str());
  {
    at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (const auto& operand : call.operands) operand.follow_host();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    *result = map_tensors(*result, [&](const Tensor& tensor) { return call.lift(tensor); });
  }
  kernels += !call.is_view && call.name != "aten::resize_";
}

torch::Library* new_library(const char* space) {
  return new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_kernels() {
  new_library("_")->fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  new_library("aten")
      ->impl("empty.memory_format", empty)
      .impl("empty_strided", empty_strided)
      .impl("copy_", copy_)
      .impl("set_.source_Storage_storage_offset", set_storage)
      .impl("set_.source_Tensor", at::native::set_tensor_)
      .impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_))
      .impl("record_stream", [](Tensor&, Stream) {});
}

// Autograd looks for devices once, which the process that this one was forked from may have done already.
void start_autograd_threads() {
  auto& engine = torch::autograd::Engine::get_default_engine();
  engine.initialize_device_threads_pool();
  if (engine.device_ready_queues_.empty()) engine.start_device_threads();
}

}  // namespace

TORCH_LIBRARY(simulated, library) {
  library.def("host", host);
  library.def("relabel", relabel);
  library.def("add_generator", [](at::Generator generator) { generators.push_back(generator); });
}

extern "C" {

void install(bool is_mps, int devices, void (*hook)(const char*)) {
  type = is_mps ? kMPS : kCUDA;
  key = is_mps ? DispatchKey::MPS : DispatchKey::CUDA;
  count = devices;
  on_wait = hook;
  SetAllocator(type, &allocator);
  impl::DeviceGuardImplRegistrar(type, new Guard);
  if (is_mps) {
    new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) MpsHooks;
  } else {
    new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) CudaHooks;
  }
  register_kernels();
  start_autograd_threads();
}

int get_device() { return current; }
void set_device(int index) { current = index; }
long kernel_count() { return kernels; }
void count_kernel() { kernels++; }
void finish_copies() { land_copies(); }
}
