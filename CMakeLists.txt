cmake_minimum_required(VERSION 3.18)
project(outrider LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# The baseline objects come first: where an inline function was compiled for several instruction
# sets, the linker keeps the first copy, and that one must run anywhere.
add_library(kernels STATIC csrc/team.cpp csrc/dispatch.cpp csrc/trial.cpp)
target_link_libraries(kernels PUBLIC Threads::Threads)

function(add_instruction_set name source header)
  add_library(${name} OBJECT csrc/${source})
  target_compile_definitions(${name} PRIVATE OUTRIDER_ISA=${name} OUTRIDER_ISA_HEADER="${header}")
  # Only the multiply-adds that the source fuses may be fused, or bits would vary with inlining.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math
                                         -fno-strict-aliasing -Wno-psabi ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable kernels.cpp portable.h)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 kernels.cpp avx2.h ${avx2})
  add_instruction_set(avx512bw kernels.cpp avx512.h ${avx512})
  add_instruction_set(avx_vnni kernels.cpp avx2.h ${avx2} -mavxvnni)
  add_instruction_set(avx512 kernels.cpp avx512.h ${avx512} -mavx512vnni)
  add_instruction_set(amx amx.cpp avx512.h ${avx512} -mavx512vnni -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon kernels.cpp neon.h -march=armv8.2-a+dotprod)
endif()

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native csrc/module.cpp)
  target_link_libraries(_native PRIVATE kernels)
  install(TARGETS _native LIBRARY DESTINATION outrider/ops/cpu)
else()
  # Runs the kernels without Python, so that an emulator can: see tests/ops/test_emulated.py.
  add_executable(kernel_outputs tests/ops/kernel_outputs.cpp)
  target_compile_options(portable PRIVATE -Og)  # builds in a fraction of the time
  target_include_directories(kernel_outputs PRIVATE csrc)
  target_link_libraries(kernel_outputs PRIVATE kernels)
endif()
