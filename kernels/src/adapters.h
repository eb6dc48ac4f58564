// Gives each sequence of a batch its own LoRA adapter. llama.cpp can only apply one set of adapters to all of them.
#pragma once

#include <span>

#include "program.h"

namespace modelserver {

// Neighbouring tokens of the batch that have the same adapter, or none. Python declares this too.
struct AdaptedChunk {
    const LowRankUpdate* updates;  // Sorted by name.
    int32_t update_count;
    int32_t tokens;
    int32_t outputs;  // How many of the tokens get logits. The last layer computes no others.
};

// The batch that this thread is computing.
struct AdaptedBatch {
    std::span<const AdaptedChunk> chunks;
    int failures = 0;  // The products whose columns could not be matched with the batch's tokens.
};

AdaptedBatch& adapted_batch();

// Call this after a MUL_MAT node has been added to the program.
void add_adapter_steps(const ggml::Tensor& node, const Kernels& kernels, Program& program);

}  // namespace modelserver
