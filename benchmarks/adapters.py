"""Throughput of eight clients over four LoRA adapters, against the base model alone and against llama-server."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import uvloop

from benchmarks import peers, report
from benchmarks.client import play
from benchmarks.servers import DEV_CACHE, MODELS, OURS, Contender, serving, started, weights_for, weights_of
from benchmarks.workloads import Prose, Workload, workloads
from modelserver_serving.runners.lora_files import LowRank, write_gguf

_ADAPTERS = 4
_RANK = 16
_BASE_ALONE = "ModelServer, the base alone"
_LLAMA_SERVER_SETTINGS = ("-np 8", "-np 16 -kvu")


def adapters(models: Sequence[str], rounds: int, seed: int, llama_server: Path | None) -> str:
    rows = []
    for model in models:
        speeds: dict[str, list[float]] = defaultdict(list)
        entries = _entries(model, llama_server)
        for number in range(rounds):
            prose = Prose(weights_for("transformers"), seed + number)
            warm_up, batch = (
                Workload(_ADAPTERS, [[prose.take(30)] for _ in range(_ADAPTERS)], 8),
                workloads(prose)["batch"],
            )
            for contender, selectors in entries[:: -1 if number % 2 else 1]:
                with started(contender, memory_seconds=None) as server:
                    uvloop.run(play(warm_up, server.url, contender.extra, by_client=selectors))
                    timing = uvloop.run(play(batch, server.url, contender.extra, by_client=selectors))
                speeds[contender.name].append(timing.tokens_per_second)
        for name, own in speeds.items():
            ratios = [ours / theirs for ours, theirs in zip(speeds[OURS], own, strict=True)]
            spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            rows.append((model, name, f"{statistics.median(own):.1f}", spread))
    return report.table(("model", "server", "tokens/s", "ours with adapters, over this"), rows)


def _entries(model: str, llama_server: Path | None) -> list[tuple[Contender, list[dict[str, Any]]]]:
    """Return each contender, and the fields with which its clients select their adapters."""
    base = weights_of(MODELS[model])
    files = [DEV_CACHE / f"bench-adapter-{number}.gguf" for number in range(_ADAPTERS)]
    for number, file in enumerate(files):
        write_gguf(str(file), "llama", _random_matrices(base, number))
    ours = serving(OURS, MODELS[model] | {"adapters": [{"name": file.stem, "model": str(file)} for file in files]})
    loading = f"--lora {','.join(map(str, files))} --lora-init-without-apply"
    by_id = [{"lora": [{"id": number, "scale": 1}]} for number in range(_ADAPTERS)]
    entries: list[tuple[Contender, list[dict[str, Any]]]] = [
        (ours, [{"model": file.stem} for file in files]),
        (serving(_BASE_ALONE, MODELS[model]), [{}]),
    ]
    for setting in _LLAMA_SERVER_SETTINGS:
        [rival] = peers.llama_servers(base, [f"{setting} {loading}"], program=llama_server)
        entries.append((replace(rival, name=f"llama-server {setting}"), by_id))
    return entries


def _random_matrices(base: Path, seed: int) -> Iterator[LowRank]:
    """Adapt every matrix of every layer, weakly enough that the model still writes text."""
    random = np.random.default_rng(seed)
    for tensor in gguf.GGUFReader(base).tensors:
        if tensor.name.startswith("blk.") and len(tensor.shape) == 2:
            inputs, outputs = map(int, tensor.shape)
            a = random.standard_normal((_RANK, inputs), np.float32)
            b = random.standard_normal((outputs, _RANK), np.float32)
            yield LowRank(tensor.name, a, b, scale=0.01 / inputs**0.5)
