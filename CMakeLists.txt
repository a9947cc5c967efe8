# Builds the native core: one shared library with a plain C ABI, not linked to Python or libtorch.
cmake_minimum_required(VERSION 3.20)
project(outgrow LANGUAGES NONE)

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
# The kernels are written in the vector extensions that GCC and Clang share.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(WARNING "No GCC or Clang found: outgrow is installed without its native core and will run on PyTorch operators.")
  return()
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Without contraction into fused multiply-adds, every instruction set computes the same bits.
# The kernels of the forward and backward pass give that up for speed: they ask for them by name (csrc/core/arithmetic.h).
add_compile_options(-Wall -Wextra -fno-math-errno -ffp-contract=off)

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
# In rising order: of two copies of an inline function the linker keeps the first, which must run on the lesser CPU.
set(isas scalar)
if(processor MATCHES "^(x86_64|AMD64|amd64)$")
  list(APPEND isas avx2 avx512)
elseif(processor MATCHES "^(aarch64|arm64|ARM64)$")
  list(APPEND isas neon)
endif()
set(flags_avx2 -mavx2 -mf16c -mfma)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # Scheduling before registers are assigned makes GCC spill the sums of a matrix product's inner loop.
  set(flags_neon -fno-schedule-insns)
  # Copies of that loop for particular arguments gain nothing, and take most of the time to compile.
  add_compile_options(-fno-ipa-cp-clone)
endif()

include_directories(csrc)
# NAME.isa.cpp is compiled once for each instruction set; every other source once, for the baseline.
file(GLOB isa_sources CONFIGURE_DEPENDS csrc/*/*.isa.cpp)
file(GLOB sources CONFIGURE_DEPENDS csrc/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "\\.isa\\.cpp$")

add_library(outgrow_core SHARED ${sources})
foreach(isa IN LISTS isas)
  string(TOUPPER ${isa} ISA)
  add_library(kernels_${isa} OBJECT ${isa_sources})
  target_compile_options(kernels_${isa} PRIVATE ${flags_${isa}})
  target_compile_definitions(kernels_${isa} PRIVATE OG_ISA=${isa} OG_ISA_${ISA})
  target_link_libraries(outgrow_core PRIVATE kernels_${isa})
endforeach()

# One name on every platform, so that the loader need not guess.
set_target_properties(outgrow_core PROPERTIES PREFIX "lib" SUFFIX ".so")
install(TARGETS outgrow_core LIBRARY DESTINATION outgrow/kernels RUNTIME DESTINATION outgrow/kernels)
