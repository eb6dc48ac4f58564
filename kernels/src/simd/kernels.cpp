// Compiled once for each instruction set. Nothing in simd/ may use a template of the standard library: the linker
// keeps one copy of each, and that could be the one that an older processor cannot run.
#include "simd/attention.h"
#include "simd/low_rank.h"
#include "simd/matmul.h"
#include "simd/quantize.h"
#include "simd/sampling.h"

namespace modelserver::INSTRUCTION_SET {

const Kernels kKernels = {quantize, multiply, attend, add_low_rank<>, block_maxima, exponentiate};

}  // namespace modelserver::INSTRUCTION_SET
