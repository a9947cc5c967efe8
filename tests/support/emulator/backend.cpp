// Registers the card of card.h as the `cuda` device of a PyTorch that was built without one.
//
// An operator runs PyTorch's CPU kernel, or one from kernels.py, on CPU tensors that alias the card's memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <set>

#include "card.h"

namespace at::native {
void resize_bytes_cpu(c10::StorageImpl* storage, size_t nbytes);
}

namespace emulator {
namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::Stream;
using Names = std::set<std::string>;

const Device kGpu(c10::kCUDA, 0);
constexpr DispatchKey kPythonKernels = DispatchKey::IPU;  // a key that nothing else uses
Card& card = *new Card;                                   // never destroyed, since tensors die at any time
State& state = card.state;

void wait_for(const Progress& point) {
  state.waits++;
  if (state.on_wait) state.on_wait();
  card.reach(point);
}

void launch(const char* name, const std::vector<Use>& uses, Engine engine, double seconds) {
  if (engine == kCompute) {
    state.operators++;
    if (state.on_operator) state.on_operator(name);
  }
  std::string fault = card.launch(name, uses, engine, seconds);
  TORCH_CHECK(fault.empty(), fault);
}

// ---- Memory, streams and generators ----

struct Allocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t nbytes) override {
    if (!nbytes) return {nullptr, kGpu};
    void* memory = card.allocate(nbytes);
    TORCH_CHECK_WITH(OutOfMemoryError, memory, "CUDA out of memory. Tried to allocate ", nbytes, " bytes, with ",
                     state.used, " of ", std::min(state.allowed, state.capacity), " in use.");
    return {memory, memory, [](void* gone) { card.free(gone); }, kGpu};
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, Stream user) override { card.record_stream(data.get(), user.id()); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex) override {
    state.statistics_calls++;
    c10::CachingDeviceAllocator::DeviceStats statistics;
    statistics.allocated_bytes[0] = statistics.reserved_bytes[0] = {state.used, state.peak};
    return statistics;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex) override { state.peak = state.used; }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex) override {
    return {std::max<int64_t>(0, state.capacity - state.used), state.capacity};
  }
};
Allocator& allocator = *new Allocator;

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    char* memory = aligned_bytes(nbytes);
    card.pin({memory, memory + nbytes + 1});  // never empty
    return {memory, memory, release, Device(c10::kCPU)};
  }
  static void release(void* memory) {
    card.unpin(memory, true);
    std::free(memory);
  }
  void copy_data(void* to, const void* from, size_t nbytes) const override { std::memcpy(to, from, nbytes); }
};

struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream numbered(int id) { return Stream(Stream::UNSAFE, kGpu, id); }
  static Progress& point(void* event) { return *static_cast<Progress*>(event); }

  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kGpu; }
  void setDevice(Device device) const override { TORCH_CHECK(device.index() <= 0, "invalid device ordinal"); }
  void uncheckedSetDevice(Device) const noexcept override {}
  Device exchangeDevice(Device device) const override {
    setDevice(device);
    return kGpu;
  }

  Stream getStream(Device) const override { return numbered(Card::stream); }
  Stream getDefaultStream(Device) const override { return numbered(0); }
  Stream getNewStream(Device, int) const override { return numbered(card.new_stream()); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return numbered(card.new_stream()); }
  Stream exchangeStream(Stream next) const override { return numbered(std::exchange(Card::stream, next.id())); }
  bool queryStream(const Stream& stream) const override { return card.query(card.record(stream.id())); }
  void synchronizeStream(const Stream& stream) const override { wait_for(card.record(stream.id())); }
  void synchronizeDevice(DeviceIndex) const override { wait_for(card.record_all()); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& user) const override {
    allocator.recordStream(data, user);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Progress;
    point(*event) = card.record(stream.id());
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<Progress*>(event); }
  void block(void* event, const Stream& stream) const override { card.make_wait(stream.id(), point(event)); }
  bool queryEvent(void* event) const override { return card.query(point(event)); }
  void synchronizeEvent(void* event) const override { wait_for(point(event)); }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    return 1e3 * (point(end).time - point(start).time);
  }
};

struct Generator : c10::GeneratorImpl {
  at::Generator on_host = at::detail::createCPUGenerator();

  Generator() : GeneratorImpl(kGpu, c10::DispatchKeySet(DispatchKey::CUDA)) {}
  c10::GeneratorImpl& inner() const { return *on_host.unsafeGetGeneratorImpl(); }
  // As on a GPU, a seed gives other numbers than on the CPU.
  void set_current_seed(uint64_t seed) override { inner().set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~inner().current_seed(); }
  uint64_t seed() override { return ~inner().seed(); }
  void set_offset(uint64_t offset) override { inner().set_offset(offset); }
  uint64_t get_offset() const override { return inner().get_offset(); }
  void set_state(const c10::TensorImpl& bytes) override { inner().set_state(bytes); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return inner().get_state(); }
  Generator* clone_impl() const override {
    auto* copy = new Generator;
    copy->on_host = on_host.clone();
    return copy;
  }
};
at::Generator& default_generator = *new at::Generator;  // the first that is made, by install()

at::Generator on_host(const at::Generator& generator) {
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found 'cpu'");
  return generator.get<Generator>()->on_host;
}

// Takes the place of PyTorch's empty hooks in memory, and so may have no fields.
struct Hooks : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  int getNumGPUs() const override { return 1; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  bool isPinnedPtr(const void* address) const override { return card.is_pinned(address); }
  at::Allocator* getCUDADeviceAllocator() const override { return &allocator; }
  at::Allocator* getPinnedMemoryAllocator() const override {
    static auto* pinned = new PinnedAllocator;
    return pinned;
  }
  const at::Generator& getDefaultGenerator(DeviceIndex) const override { return default_generator; }
  at::Generator getNewGenerator(DeviceIndex) const override {
    auto made = at::make_generator<Generator>();
    if (!default_generator.defined()) default_generator = made;
    return made;
  }
};
static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));

// ---- Tensors ----

Range range_of(const Tensor& tensor) {
  if (!tensor.numel()) return {};
  size_t extent = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  size_t offset = tensor.storage_offset() * tensor.itemsize();
  TORCH_CHECK(offset + extent <= tensor.storage().nbytes(), "CUDA error: an illegal memory access was encountered");
  char* begin = static_cast<char*>(tensor.storage().mutable_data()) + offset;
  return {begin, begin + extent};
}

Tensor shaped_like(const Tensor& model, c10::Storage storage, DispatchKey key) {
  Tensor made = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), model.dtype());
  made.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  made._set_conj(model.is_conj());
  made._set_neg(model.is_neg());
  return made;
}

Tensor host_alias(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  c10::DataPtr borrowed(tensor.storage().mutable_data(), Device(c10::kCPU));
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(borrowed), c10::GetCPUAllocator(), true);
  return shaped_like(tensor, std::move(storage), DispatchKey::CPU);
}

c10::Storage copied_to_card(const c10::Storage& storage) {
  c10::Storage copy({}, storage.nbytes(), &allocator, true);
  if (storage.nbytes()) std::memcpy(copy.mutable_data(), storage.data(), storage.nbytes());
  return copy;
}

// A kernel may have resized its `out` argument.
void follow_alias(const Tensor& tensor, const Tensor& alias) {
  if (tensor.storage().data() != alias.storage().data()) {
    c10::Storage grown = copied_to_card(alias.storage());
    tensor.storage().set_data_ptr_noswap(std::move(grown.mutable_data_ptr()));
    tensor.storage().set_nbytes(grown.nbytes());
  }
  if (tensor.sizes() != alias.sizes() || tensor.strides() != alias.strides())
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
}

template <typename Function>
void map_tensors(IValue& value, const Function& function) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) value = function(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    c10::impl::GenericList mapped(value.toList().elementType());
    for (IValue item : value.toListRef()) {
      map_tensors(item, function);
      mapped.push_back(std::move(item));
    }
    value = std::move(mapped);
  }
}

// ---- Operators ----

// Their CPU kernels touch no values, and suit any device.
const Names kDeviceless{"aten::as_strided", "aten::view",    "aten::_reshape_alias", "aten::unfold",   "aten::resize_",
                        "aten::set_",       "aten::is_set_to", "aten::view_as_real", "aten::view_as_complex"};
// The host needs a value from the device before it can return.
const Names kWaiting{"aten::_local_scalar_dense", "aten::nonzero",    "aten::equal",    "aten::masked_select",
                     "aten::_unique2",            "aten::unique_dim", "aten::bincount", "aten::unique_consecutive",
                     "aten::repeat_interleave"};
// Without cuDNN these would choose CUDA's own slow kernels.
const Names kConvolutions{"aten::convolution", "aten::convolution_backward"};

double flops_of(const std::string& name, const IValue* arguments) {
  static const std::map<std::string, int> first_factor{{"aten::mm", 0},      {"aten::bmm", 0},    {"aten::_int_mm", 0},
                                                       {"aten::addmm", 1},   {"aten::addmm_", 1}, {"aten::baddbmm", 1},
                                                       {"aten::baddbmm_", 1}};
  if (auto found = first_factor.find(name); found != first_factor.end())
    return 2.0 * arguments[found->second].toTensor().numel() * arguments[found->second + 1].toTensor().size(-1);
  if (!name.starts_with("aten::_scaled_dot_product_efficient_attention")) return 0;
  bool is_backward = name.ends_with("backward");
  double product = 2.0 * arguments[is_backward].toTensor().numel() * arguments[is_backward + 1].toTensor().size(-2);
  bool is_causal = arguments[is_backward ? 11 : 6].toBool();
  return product * (is_backward ? 5 : 2) / (is_causal ? 2 : 1);
}

double compute_seconds(double flops, const std::vector<Use>& uses) {
  if (!state.timed) return 0;
  double nbytes = 0;
  for (const Use& use : uses) nbytes += use.range.size();
  return std::max(flops / state.flops, nbytes / state.memory_bytes_per_second);
}

// Lends the card's generator to a CPU kernel that takes none as an argument.
struct BorrowedGenerator {
  at::Generator host = at::detail::getDefaultCPUGenerator();
  Tensor saved = host.get_state();

  BorrowedGenerator() { host.set_state(on_host(default_generator).get_state()); }
  ~BorrowedGenerator() {
    on_host(default_generator).set_state(host.get_state());
    host.set_state(saved);
  }
};

void run_deviceless(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void run_kernel(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  struct Operand {
    Tensor tensor, alias;
    bool is_written;
  };
  const std::string& name = op.schema().name();
  const auto& formals = op.schema().arguments();
  size_t first = stack->size() - formals.size();
  double flops = flops_of(name, &(*stack)[first]);
  bool waits = kWaiting.contains(name);
  bool borrows_generator = op.hasTag(at::Tag::nondeterministic_seeded);
  std::vector<Operand> operands;

  for (size_t i = 0; i < formals.size(); i++) {
    IValue& value = (*stack)[first + i];
    const std::string& formal = formals[i].name();
    bool is_written = formals[i].alias_info() && formals[i].alias_info()->isWrite();
    bool is_index = formal == "indices" && value.isList();
    if (formal == "generator") {
      value = on_host(value.isNone() ? default_generator : value.toGenerator());
      borrows_generator = false;
    }
    if (formal == "output_size" && name == "aten::repeat_interleave") waits = value.isNone();
    if (value.isDevice()) value = Device(c10::kCPU);
    map_tensors(value, [&](const Tensor& tensor) {
      waits |= is_index && (tensor.scalar_type() == at::kBool || tensor.is_cpu());
      if (!tensor.is_cuda()) {
        bool is_scalar = tensor.dim() == 0 && !is_written && formal != "state_steps";
        TORCH_CHECK(is_scalar || is_index, "Expected all tensors to be on the same device, but ", name, " got ", formal,
                    " on ", tensor.device());
        return tensor;
      }
      range_of(tensor);  // which checks its bounds
      for (Operand& known : operands) {
        if (!known.tensor.is_same(tensor)) continue;
        known.is_written |= is_written;
        return known.alias;
      }
      return operands.emplace_back(tensor, host_alias(tensor), is_written).alias;
    });
  }

  {
    c10::impl::ExcludeDispatchKeyGuard below(c10::autocast_dispatch_keyset |
                                             c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    std::optional<BorrowedGenerator> generator;
    if (borrows_generator) generator.emplace();
    DispatchKey key = op.hasKernelForDispatchKey(kPythonKernels) ? kPythonKernels : DispatchKey::CPU;
    op.redispatchBoxed(c10::DispatchKeySet(key), stack);
  }

  std::vector<Use> uses;
  for (const Operand& operand : operands) {
    if (operand.is_written) follow_alias(operand.tensor, operand.alias);
    uses.push_back({range_of(operand.tensor), operand.is_written});
  }
  for (size_t i = first; i < stack->size(); i++) {
    map_tensors((*stack)[i], [&](const Tensor& result) {
      for (const Operand& operand : operands)
        if (operand.alias.is_same(result)) return operand.tensor;
      Tensor made = shaped_like(result, copied_to_card(result.storage()), DispatchKey::CUDA);
      uses.push_back({range_of(made), true});
      return made;
    });
  }
  launch(name.c_str(), uses, kCompute, compute_seconds(flops, uses));
  if (waits) wait_for(card.record(Card::stream));
}

// One launch for a whole list, unless the list spans devices.
void run_foreach(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  bool spans_devices = false;
  for (const IValue& value : torch::jit::last(*stack, op.schema().arguments().size()))
    if (value.isTensorList())
      for (const IValue& item : value.toListRef()) spans_devices |= !item.toTensor().is_cuda();
  (spans_devices ? run_deviceless : run_kernel)(op, stack);
}

void copy_values(const Tensor& target, const Tensor& source) {
  c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  host_alias(target).copy_(host_alias(source));
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.is_meta() || !target.numel()) return target;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.is_cuda() && source.is_cuda()) {
    std::vector<Use> uses{{range_of(source), false}, {range_of(target), true}};
    launch("aten::copy_", uses, kCompute, compute_seconds(0, uses));
    copy_values(target, source);
    return target;
  }
  bool is_upload = target.is_cuda();
  Engine engine = is_upload ? kUpload : kDownload;
  const Tensor& host = is_upload ? source : target;
  const Tensor& device = is_upload ? target : source;
  // PyTorch converts the dtype on the GPU for a copy that does not block, and else on the host.
  int64_t nbytes = target.numel() * (non_blocking ? host : device).itemsize();
  bool is_pinned = host.is_non_overlapping_and_dense() && card.is_pinned(range_of(host).begin);
  (is_upload ? state.uploaded_bytes : state.downloaded_bytes) += nbytes;
  if (!is_pinned) state.pageable_bytes += nbytes;
  double seconds = state.timed ? nbytes / state.bus_bytes_per_second : 0;
  launch(is_upload ? "an upload" : "a download", {{range_of(device), is_upload}}, engine, seconds);
  card.end_copies_before(range_of(host));
  copy_values(target, source);
  if (non_blocking && is_pinned)
    card.prolong_copy(range_of(host), engine);
  else if (!non_blocking || !is_upload)  // the driver stages an upload from pageable memory, and returns
    wait_for(card.record(Card::stream));
  return target;
}

template <typename T>
using Maybe = std::optional<T>;

Tensor empty(c10::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<Device> device, Maybe<bool>,
             Maybe<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard checked(device);
  c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &allocator, keys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                     Maybe<Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard checked(device);
  c10::DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &allocator, keys, c10::dtype_or_default(dtype));
}

void record_stream(Tensor& tensor, Stream user) { allocator.recordStream(tensor.storage().data_ptr(), user); }

void register_kernels() {
  auto& library = *new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("copy_", copy);
  library.impl("record_stream", record_stream);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(full);
    if (!op || !full.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    std::string name = c10::toString(full);
    if (kDeviceless.contains(full.name))
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_deviceless>());
    else if (full.name.starts_with("aten::_foreach_"))
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_foreach>());
    else if (op->hasKernelForDispatchKey(DispatchKey::CPU) || op->hasKernelForDispatchKey(kPythonKernels) ||
             kConvolutions.contains(full.name))
      library.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<run_kernel>());
  }
}

}  // namespace

extern "C" {

void emulator_install() {
  c10::impl::device_guard_impl_registry[size_t(c10::kCUDA)].store(new Guard);
  // PyTorch looks for its hooks once, which it has done by now.
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10::SetAllocator(c10::kCUDA, &allocator);
  register_kernels();
}

State* emulator_state() { return &state; }
double* emulator_time() { return &card.now(); }
void emulator_use_time(double* time) { Card::own_time = time; }
void emulator_drain() { card.reach(card.record_all()); }
void emulator_start_afresh() { card.start_afresh(); }
bool emulator_pin(char* begin, size_t nbytes) { return card.pin({begin, begin + nbytes}); }
bool emulator_unpin(char* begin) { return card.unpin(begin, false); }

// False if the bytes do not fit.
bool emulator_resize(c10::StorageImpl* storage, size_t nbytes) {
  try {
    at::native::resize_bytes_cpu(storage, nbytes);
    return true;
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
}

// The faults since the last call, one a line.
const char* emulator_take_faults() {
  static std::string taken;
  taken = std::exchange(card.faults, {});
  return taken.c_str();
}
}

}  // namespace emulator
