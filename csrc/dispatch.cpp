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

namespace {

struct Build {
  const char* name;
  Kernels kernels;
};

std::vector<Build> runnable_builds() {
  std::vector<Build> builds;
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

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : runnable_builds()) names.emplace_back(build.name);
  return names;
}

Kernels kernels_for(const std::string& instruction_set) {
  for (const Build& build : runnable_builds()) {
    if (instruction_set == build.name) return build.kernels;
  }
  throw std::invalid_argument("this processor cannot run the " + instruction_set + " kernels");
}

}  // namespace outrider
