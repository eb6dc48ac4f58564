#include "adapters.h"

#include <algorithm>
#include <string_view>

namespace modelserver {
namespace {

const LowRankUpdate* find_update(const AdaptedChunk& chunk, std::string_view weight) {
    const std::span updates(chunk.updates, chunk.update_count);
    const auto name_of = [](const LowRankUpdate& update) { return std::string_view(update.weight); };
    const auto found = std::ranges::lower_bound(updates, weight, {}, name_of);
    return found != updates.end() && name_of(*found) == weight ? &*found : nullptr;
}

bool fits(const LowRankUpdate& update, const ggml::Tensor& node) {
    const ggml::Tensor& input = *node.src[1];
    const bool is_plain = input.type == ggml::Type::f32 && input.nb[0] == sizeof(float) &&
                          node.type == ggml::Type::f32 && node.row_count() == node.ne[1];
    return is_plain && update.inputs == input.ne[0] && update.outputs == node.ne[0];
}

// Columns of one adapter share a task, and so one reading of its weights, even if they are of different sequences.
void add_column(std::vector<LowRankTask>& tasks, const LowRankUpdate& update, const ggml::Tensor& node, int column) {
    const auto has_update = [&](const LowRankTask& task) { return task.update == &update; };
    const auto last = std::ranges::find_if(tasks.rbegin(), tasks.rend(), has_update);
    const bool has_room = last != tasks.rend() && last->columns < kLowRankColumns;
    LowRankTask& task = has_room ? *last : tasks.emplace_back(LowRankTask{&update, 0, {}, {}, nullptr});
    task.inputs[task.columns] = node.src[1]->at<float>(0, column);
    task.outputs[task.columns++] = node.at<float>(0, column);
}

}  // namespace

AdaptedBatch& adapted_batch() {
    thread_local AdaptedBatch batch;
    return batch;
}

void add_adapter_steps(const ggml::Tensor& node, const Kernels& kernels, Program& program) {
    AdaptedBatch& batch = adapted_batch();
    int tokens = 0;
    int outputs = 0;
    for (const AdaptedChunk& chunk : batch.chunks) {
        tokens += chunk.tokens;
        outputs += chunk.outputs;
    }
    const bool has_all_tokens = node.row_count() == tokens;

    std::vector<LowRankTask> tasks;
    int end = 0;
    for (const AdaptedChunk& chunk : batch.chunks) {
        const int first = end;
        end += has_all_tokens ? chunk.tokens : chunk.outputs;
        const LowRankUpdate* update = find_update(chunk, node.src[0]->name);
        if (update == nullptr) {
            continue;
        }
        if (!fits(*update, node) || (!has_all_tokens && node.row_count() != outputs)) {
            ++batch.failures;
            return;
        }
        for (int column = first; column < end; ++column) {
            add_column(tasks, *update, node, column);
        }
    }
    if (tasks.empty()) {
        return;
    }
    const int count = static_cast<int>(tasks.size());
    program.add_step(count, [&kernels, tasks = std::move(tasks)](const Task& taken) {
        thread_local std::vector<float> reduced;
        LowRankTask task = tasks[taken.index];
        reduced.resize(static_cast<size_t>(kLowRankColumns) * task.update->rank);
        task.reduced = reduced.data();
        kernels.add_low_rank(task);
    });
}

}  // namespace modelserver
