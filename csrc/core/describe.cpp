// Reads where many tensors lie, through PyTorch's stable C shim: from Python each property costs as much as all of this.
#include "core/core.h"

namespace {

// The shim's handle is the address of an at::Tensor, which is one pointer, to the tensor's implementation.
using Handle = void* const*;

// In the order of kernels/describe.py. Each getter returns 0 on success.
struct Shim {
  int32_t (*get_layout)(Handle, int32_t*);
  int32_t (*get_device_type)(Handle, int32_t*);
  int32_t (*get_dtype)(Handle, int32_t*);
  int32_t (*get_numel)(Handle, int64_t*);
  int32_t (*is_contiguous)(Handle, bool*);
  int32_t (*get_data_ptr)(Handle, void**);
  int32_t (*layout_strided)();
  int32_t (*device_type_cpu)();
};

struct Description {
  void* address;
  int64_t numel;
  int64_t dtype;
};

}  // namespace

// Returns whether all are contiguous arrays in host memory; if not, the descriptions are incomplete.
OG_EXPORT bool og_describe(const Shim* shim, void* const* tensors, int64_t count, Description* descriptions) {
  constexpr int64_t kAhead = 8;
  const int32_t strided = shim->layout_strided(), cpu = shim->device_type_cpu();
  for (int64_t i = 0; i < count; ++i) {
    if (i + kAhead < count)
      for (int offset = 0; offset < 256; offset += 64) __builtin_prefetch((char*)tensors[i + kAhead] + offset);
    const Handle tensor = tensors + i;
    Description& description = descriptions[i];
    int32_t layout, device, dtype;
    bool contiguous;
    if (shim->get_layout(tensor, &layout) || layout != strided) return false;
    if (shim->get_device_type(tensor, &device) || device != cpu) return false;
    if (shim->is_contiguous(tensor, &contiguous) || !contiguous) return false;
    if (shim->get_dtype(tensor, &dtype) || shim->get_numel(tensor, &description.numel)) return false;
    if (shim->get_data_ptr(tensor, &description.address) || !description.address) return false;
    description.dtype = dtype;
  }
  return true;
}
