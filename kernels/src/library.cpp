// What Python calls.
#include <string_view>
#include <utility>

#include "adapters.h"
#include "ggml/hooks.h"
#include "sampling.h"

#define EXPORT extern "C" [[gnu::visibility("default")]]

using modelserver::Kernels;
namespace ggml = modelserver::ggml;

// The kernels for an instruction set, or null if this processor lacks it.
EXPORT const Kernels* modelserver_kernels(const char* instruction_set) {
    // Every processor with AVX2 has F16C too.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
    const std::string_view name = instruction_set;
    if (name == "avx512-vnni" && has_vnni) {
        return &modelserver::avx512::kKernels;
    }
    if (name == "avx2" && has_avx2) {
        return &modelserver::avx2::kKernels;
    }
    return nullptr;
}

EXPORT const char* modelserver_verify(void* ggml_library) { return ggml::verify(ggml_library); }

EXPORT void modelserver_install(void* ggml_library, ggml::Device* cpu, const Kernels* kernels) {
    ggml::install(ggml_library, *cpu, *kernels);
}

EXPORT void modelserver_uninstall() { ggml::uninstall(); }

EXPORT void modelserver_usage(ggml::Usage* usage) { *usage = ggml::usage(); }

// The chunks apply to what this thread computes until `modelserver_end_adapters`, which returns the failures.
EXPORT void modelserver_begin_adapters(const modelserver::AdaptedChunk* chunks, int count) {
    modelserver::adapted_batch() = {{chunks, static_cast<size_t>(count)}, 0};
}

EXPORT int modelserver_end_adapters() { return std::exchange(modelserver::adapted_batch(), {}).failures; }

EXPORT void modelserver_sample(const Kernels* kernels, const modelserver::Draw* draws, int count, int32_t* tokens) {
    for (int index = 0; index < count; ++index) {
        tokens[index] = modelserver::sample(*kernels, draws[index]);
    }
}
