// Chooses among the builds of kernels.cpp at run time.
#include "dispatch.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace outrider {

// clang-format off
namespace amx { void run(const Op&, Worker&); }
namespace avx512 { void run(const Op&, Worker&); }
namespace avx512bw { void run(const Op&, Worker&); }
namespace avx_vnni { void run(const Op&, Worker&); }
namespace avx2 { void run(const Op&, Worker&); }
namespace neon { void run(const Op&, Worker&); }
namespace portable { void run(const Op&, Worker&); }
// clang-format on

#if defined(__x86_64__)
// Not every compiler has names for these two.
static bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
}

static bool may_use_amx() {
#if defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // of arch_prctl, since Linux 5.16
  unsigned a, b, c, d;
  const bool has_int8_tiles = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 24 & 3) == 3;
  return has_int8_tiles && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}
#endif

// Each build's name and kernels, fastest first.
static std::vector<std::pair<std::string, Kernels>> runnable_builds() {
  std::vector<std::pair<std::string, Kernels>> builds;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) {
      if (may_use_amx()) builds.push_back({"amx", amx::run});
      builds.push_back({"avx512", avx512::run});
    }
    builds.push_back({"avx512bw", avx512bw::run});
  }
  // Every processor with both of these has F16C too.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni()) builds.push_back({"avx_vnni", avx_vnni::run});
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
