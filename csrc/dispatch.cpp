// Chooses among the builds of kernels.cpp at run time.
#include "dispatch.h"

#include <stdexcept>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace outrider {

// clang-format off
namespace avx512 { void run(const Op&, Worker&); }
namespace avx2 { void run(const Op&, Worker&); }
namespace neon { void run(const Op&, Worker&); }
namespace portable { void run(const Op&, Worker&); }
// clang-format on

// Each build's name and kernels, fastest first.
static std::vector<std::pair<std::string, Kernels>> runnable_builds() {
  std::vector<std::pair<std::string, Kernels>> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
    builds.push_back({"avx512", avx512::run});
  }
  // Every processor with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    builds.push_back({"avx2", avx2::run});
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) builds.push_back({"neon", neon::run});
#elif defined(__aarch64__) && defined(__APPLE__)
  builds.push_back({"neon", neon::run});
#endif
  builds.push_back({"portable", portable::run});
  return builds;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, kernels] : runnable_builds()) names.push_back(name);
  return names;
}

Kernels kernels_for(const std::string& instruction_set) {
  for (const auto& [name, kernels] : runnable_builds()) {
    if (instruction_set == name) return kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + instruction_set + " kernels");
}

}  // namespace outrider
