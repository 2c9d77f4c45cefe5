cmake_minimum_required(VERSION 3.18)
project(outrider LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

# The baseline objects come first: where an inline function was compiled for several instruction
# sets, the linker keeps the first copy, and that one must run anywhere.
add_library(kernels STATIC csrc/team.cpp csrc/dispatch.cpp)
target_link_libraries(kernels PUBLIC Threads::Threads)

function(add_instruction_set name)
  add_library(${name} OBJECT csrc/kernels.cpp)
  target_compile_definitions(${name} PRIVATE OUTRIDER_ISA=${name} OUTRIDER_ISA_HEADER="${name}.h")
  # Only the multiply-adds that the source fuses may be fused, or bits would vary with inlining.
  target_compile_options(${name} PRIVATE -O3 -ffp-contract=off -fno-math-errno -fno-trapping-math
                                         -fno-strict-aliasing -Wno-psabi ${ARGN})
  target_sources(kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_instruction_set(neon -march=armv8.2-a+dotprod)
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
