// The inner loops, and the plain data that they work on. Each instruction set has its own copy of the loops.
#pragma once

#include <cstddef>
#include <cstdint>

namespace modelserver {

constexpr int kCacheLine = 64;

// Matrix products

enum class Format : uint8_t { q8_0, q4_0, q5_0, q4_k, q5_k, q6_k };

// Weights are stored and multiplied in panels of this many rows. See weights.h.
constexpr int kPanelRows = 32;
constexpr int kMaxColumns = 128;
constexpr int kBlockValues = 32;

// 32 values of one input column, quantized to 8 bits.
struct InputBlock {
    int32_t quads[kBlockValues / 4];
    float scale;
    float bias;             // Takes kIntegerOrigin out of a scaled dot product again. See matmul.h.
    float negative_sum;     // Scaled, for formats whose weights have a minimum.
    uint32_t signed_start;  // Where a dot product with 8-bit weights starts.
    int16_t half_sums[2];   // For formats whose weights have a zero point.
};

// One panel of weights times some input columns.
struct PanelProduct {
    Format format;
    const uint8_t* panel;
    int rows;
    int blocks;
    int columns;
    const InputBlock* inputs;   // [block][column]
    float* const* outputs;      // For each column.
    const uint8_t* next_panel;  // Memory to prefetch, of no more than this panel's size.
    ptrdiff_t next_panel_bytes;
};

// Attention

constexpr int kBlockCells = 64;
constexpr int kMaxGroupTokens = 64;

// Cells of the KV cache that are computed together, and the tokens of a group that attend to them.
struct CellBlock {
    int count;
    uint64_t tokens;
    int32_t cells[kBlockCells];
    uint64_t visible[kMaxGroupTokens];  // For each token, a bit for each cell.
};

// The keys or the values of some heads.
struct CacheView {
    const uint8_t* data;
    size_t cell_stride;
    size_t head_stride;
    int head_size;
    bool is_q8_0;  // Else f16.
};

// A softmax in progress. Its weights are 2^(score - exponent), and the exponent is a whole number.
struct Softmax {
    float exponent;
    double sum;
};

// Attention over some blocks, for one row for each KV head, token and query head of that KV head, in that order.
struct AttentionTask {
    const CellBlock* blocks;
    int block_count;
    CacheView keys;
    CacheView values;
    int kv_heads;
    int tokens;
    int heads_per_kv_head;
    float scale;
    float soft_cap;  // 0 for none.
    const float* const* queries;
    Softmax* softmaxes;
    float* outputs;  // Weighted sums of values, not yet divided by the softmax's sum.
    float* scratch;  // kBlockCells floats for each row, and for each value of the larger head.
};

constexpr int kMaxTaskRows = 256;

// LoRA

// Both sides of an adapted matrix must be multiples of this.
constexpr int kLowRankRun = 16;
constexpr int kLowRankColumns = 4;

// What an adapter adds to one product: B * A * input. Python declares this too.
struct LowRankUpdate {
    const char* weight;  // The name of the model's tensor.
    const uint16_t* a;   // f16, [rank][inputs]
    const uint16_t* b;   // f16, [outputs / kLowRankRun][rank][kLowRankRun]
    int32_t rank;
    int32_t inputs;
    int32_t outputs;
};

struct LowRankTask {
    const LowRankUpdate* update;
    int columns;
    const float* inputs[kLowRankColumns];
    float* outputs[kLowRankColumns];
    float* reduced;  // Room for `rank` floats for each column.
};

// Sampling

constexpr int kLogitBlock = 64;

struct Kernels {
    void (*quantize)(const float* values, int blocks, InputBlock* first, int stride);
    void (*multiply)(const PanelProduct& product);
    void (*attend)(const AttentionTask& task);
    void (*add_low_rank)(const LowRankTask& task);
    // A block that holds a NaN has NaN for its maximum.
    void (*block_maxima)(const float* logits, int blocks, float* maxima);
    // Replaces each logit by exp((logit - largest) / temperature).
    void (*exponentiate)(float* logits, int blocks, float largest, float temperature, float* block_sums);
};

namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace modelserver
