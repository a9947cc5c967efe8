# The source of the AVX-512 kernels, with its 16 lanes and its tiles, compiled to AVX2 instructions.
cmake_minimum_required(VERSION 3.20)
project(halves LANGUAGES CXX)

set(csrc ${PROJECT_SOURCE_DIR}/../../../csrc)
file(GLOB isa_sources CONFIGURE_DEPENDS ${csrc}/*/*.isa.cpp)
add_library(outgrow_core SHARED ${csrc}/core/core.cpp ${isa_sources})
target_include_directories(outgrow_core PRIVATE ${csrc})
target_include_directories(outgrow_core SYSTEM PRIVATE .)
target_compile_definitions(outgrow_core PRIVATE OG_ISA=avx512 OG_ISA_AVX512)
target_compile_options(outgrow_core PRIVATE -std=c++17 -O1 -ffp-contract=off -Wno-psabi -mavx2 -mf16c -mfma)
