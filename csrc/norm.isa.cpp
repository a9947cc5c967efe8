// Passes over gradients.
#include "core.h"
#include "simd.h"

OG_EXPORT int32_t OG_KERNEL(lanes)() { return kLanes; }
