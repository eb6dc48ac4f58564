// Decides, node by node, whose kernel computes a graph.
#pragma once

#include "attention.h"
#include "matmul.h"

namespace modelserver::ggml {

using Dequantize = void (*)(const void* blocks, float* values, int64_t count);

// How many nodes of each kind were ours. Users see it, as the answer to which kernels are in use.
struct Usage {
    int64_t matmuls;
    int64_t attentions;
};

// What the rewriters of all backends share.
struct Shared {
    WeightRegistry weights;
    std::map<Type, Dequantize> dequantizers;
    // Whether we saw this buffer allocated. A mapped file cannot be packed in place.
    bool (*owns)(const Buffer*) = nullptr;
    std::atomic<int64_t> matmuls;
    std::atomic<int64_t> attentions;
};

class Rewriter {
public:
    Rewriter(const Kernels& kernels, Shared& shared)
        : kernels_(kernels), shared_(shared), matmul_(kernels), attention_(kernels) {}

    // The result points into this object, and is good until the next call.
    Graph rewrite(const Graph& graph, int threads);

private:
    bool add_own_steps(const Tensor& node);
    bool add_matmul(const Tensor& node);
    bool add_row_lookup(const Tensor& node);
    void leave_to_ggml(Tensor* node);

    Program program_;
    const Kernels& kernels_;
    Shared& shared_;
    Matmul matmul_;
    Attention attention_;
};

}  // namespace modelserver::ggml
