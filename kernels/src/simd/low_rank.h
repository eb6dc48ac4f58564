// Adds a LoRA adapter's update to a product. A column's result does not depend on the instruction set or on the tile.
#pragma once

#include "simd/kernels.h"
#include "simd/vectors.h"

namespace modelserver::INSTRUCTION_SET {

constexpr int kRunVectors = kLowRankRun / kLanes;

// reduced[column * rank + row] = the dot product of A's row and the column.
template <int Columns>
inline void project_down(const LowRankTask& task) {
    const LowRankUpdate& update = *task.update;
    const uint16_t* weights = update.a;
    for (int row = 0; row < update.rank; ++row) {
        Floats sums[Columns][kRunVectors] = {};
        for (int start = 0; start < update.inputs; start += kLowRankRun) {
#pragma GCC unroll 4
            for (int vector = 0; vector < kRunVectors; ++vector, weights += kLanes) {
                const Floats factors = load_f16(weights);
#pragma GCC unroll 4
                for (int column = 0; column < Columns; ++column) {
                    const auto values = load<Floats>(task.inputs[column] + start + vector * kLanes);
                    sums[column][vector] = fma(factors, values, sums[column][vector]);
                }
            }
        }
        for (int column = 0; column < Columns; ++column) {
            Floats total = sums[column][0];
            for (int vector = 1; vector < kRunVectors; ++vector) {
                total += sums[column][vector];
            }
            task.reduced[column * update.rank + row] = sum_of(total);
        }
    }
}

template <int Columns>
inline void project_up(const LowRankTask& task) {
    const LowRankUpdate& update = *task.update;
    const uint16_t* weights = update.b;
    for (int start = 0; start < update.outputs; start += kLowRankRun) {
        Floats sums[Columns][kRunVectors] = {};
        for (int row = 0; row < update.rank; ++row) {
#pragma GCC unroll 4
            for (int vector = 0; vector < kRunVectors; ++vector, weights += kLanes) {
                const Floats factors = load_f16(weights);
#pragma GCC unroll 4
                for (int column = 0; column < Columns; ++column) {
                    const Floats value = splat(task.reduced[column * update.rank + row]);
                    sums[column][vector] = fma(factors, value, sums[column][vector]);
                }
            }
        }
#pragma GCC unroll 4
        for (int column = 0; column < Columns; ++column) {
#pragma GCC unroll 4
            for (int vector = 0; vector < kRunVectors; ++vector) {
                float* result = task.outputs[column] + start + vector * kLanes;
                store(result, load<Floats>(result) + sums[column][vector]);
            }
        }
    }
}

template <int Columns = kLowRankColumns>
inline void add_low_rank(const LowRankTask& task) {
    if (task.columns == Columns) {
        project_down<Columns>(task);
        project_up<Columns>(task);
    } else if constexpr (Columns > 1) {
        add_low_rank<Columns - 1>(task);
    }
}

}  // namespace modelserver::INSTRUCTION_SET
