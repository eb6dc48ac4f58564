#include "ggml/rewriter.h"

#include "adapters.h"

namespace modelserver::ggml {

namespace {

bool computes_nothing(const Tensor& node) {
    const bool is_view = node.op == Op::none || node.op == Op::reshape || node.op == Op::view ||
                         node.op == Op::permute || node.op == Op::transpose;
    return is_view || (node.flags & kComputeFlag) == 0 || node.ne[0] * node.row_count() == 0;
}

}  // namespace

Graph Rewriter::rewrite(const Graph& graph, int threads) {
    program_.clear();
    matmul_.start_graph();
    attention_.start_graph(threads);
    for (int index = 0; index < graph.n_nodes; ++index) {
        Tensor* node = graph.nodes[index];
        if (computes_nothing(*node)) {
            continue;
        }
        if (!add_own_steps(*node)) {
            leave_to_ggml(node);
        }
        if (node->op == Op::mul_mat) {
            add_adapter_steps(*node, kernels_, program_);
        }
    }
    // The copy keeps the counts of each tensor's uses, by which ggml fuses its own nodes.
    Graph rewritten = graph;
    rewritten.nodes = program_.nodes().data();
    rewritten.size = rewritten.n_nodes = static_cast<int>(program_.nodes().size());
    return rewritten;
}

bool Rewriter::add_own_steps(const Tensor& node) {
    if (node.op == Op::flash_attn_ext && attention_.add_steps(node, program_)) {
        ++shared_.attentions;
        return true;
    }
    if (Matmul::covers(node) && add_matmul(node)) {
        ++shared_.matmuls;
        return true;
    }
    return node.op == Op::get_rows && add_row_lookup(node);
}

bool Rewriter::add_matmul(const Tensor& node) {
    const Tensor& tensor = *node.src[0];
    const PackedWeights* weights = shared_.owns(tensor.buffer) ? shared_.weights.pack(tensor, program_) : nullptr;
    if (weights != nullptr) {
        matmul_.add_steps(node, *weights, program_);
    }
    return weights != nullptr;
}

// Many models use one matrix for both their embeddings and their output, and it is packed for the output.
bool Rewriter::add_row_lookup(const Tensor& node) {
    const Tensor& table = *node.src[0];
    const Tensor& rows = *node.src[1];
    const bool is_plain = is_packable(table) && table.ne[2] == 1 && rows.row_count() == 1 && node.type == Type::f32;
    const PackedWeights* weights = is_plain ? shared_.weights.find(table) : nullptr;
    if (weights == nullptr) {
        return false;
    }
    const Dequantize dequantize = shared_.dequantizers.at(table.type);
    program_.add_step(static_cast<int>(rows.ne[0]), [=, &node, &table, &rows](const Task& task) {
        std::vector<uint8_t> blocks(table.nb[1]);
        weights->read_row(*rows.at<int32_t>(task.index), blocks.data());
        dequantize(blocks.data(), node.at<float>(0, task.index), table.ne[0]);
    });
    return true;
}

void Rewriter::leave_to_ggml(Tensor* node) {
    for (const Tensor* source : node->src) {
        if (source != nullptr) {
            shared_.weights.unpack(*source, program_);
        }
    }
    if (node->op == Op::set_rows) {
        attention_.note_cache_write(*node);
    }
    matmul_.note_write(*node);
    program_.add_node(node);
}

}  // namespace modelserver::ggml
