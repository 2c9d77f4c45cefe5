// Compiled once per instruction set, each time into the namespace that OUTRIDER_ISA names.
//
// One rule holds in every kernel: the arithmetic that produces an output, and its order, depend
// on nothing but that output's own inputs. Rows, tiles and threads only decide who does it.
#include "dispatch.h"
#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/experts.h"
#include "kernels/heads.h"
#include "kernels/hyper.h"
#include "kernels/interleave.h"
#include "kernels/linear.h"
#include "kernels/quantize.h"
#include "kernels/recurrence.h"
#include "kernels/sampling.h"
#include "kernels/sparse_attention.h"

namespace outrider::OUTRIDER_ISA {

void run(const Op& op, Worker& worker) {
  std::visit([&](const auto& which) { execute(which, worker); }, op);
}

}  // namespace outrider::OUTRIDER_ISA
