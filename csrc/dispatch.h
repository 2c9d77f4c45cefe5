// Every op, and the kernels that run them.
#pragma once

#include <string>
#include <variant>

#include "ops.h"
#include "team.h"

namespace outrider {

using Op =
    std::variant<Embed, Place, Elementwise, Linear, RotateAndStore, Attend, Sample, LogSumExp,
                 Quantize, Interleave, Stream, Route, RoutedLinear, Combine, StoreRows, KeepRows,
                 Convolve, Recur, Compress, SelectTop, Ungroup, AttendRows, HyperGates, HyperMerge>;

// Runs one op on a team: each worker that takes part calls it.
using Kernels = void (*)(const Op&, Worker&);

// The instruction sets that this build has and this processor runs, fastest first.
std::vector<std::string> instruction_sets();
Kernels kernels_for(const std::string& instruction_set);

// How many times as fast as `trusted` these kernels multiply a prompt, or 0 if any bit differs.
double trial(Kernels kernels, Kernels trusted);

}  // namespace outrider
