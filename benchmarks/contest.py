"""Interleaved rounds: each contender in turn is started afresh and given the same new prompts."""

import statistics
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import uvloop

from benchmarks.client import Timing, play
from benchmarks.servers import CACHE_TOKENS, Contender, started, weights_for
from benchmarks.workloads import Prose, Workload, workloads

# A peer configuration this far behind the best one in the first round is not run again on that workload.
_OUT_OF_REACH = 0.8


@dataclass
class Results:
    timings: dict[str, dict[str, list[Timing]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    """By workload and contender, a timing for each round."""
    peak_bytes: dict[str, int] = field(default_factory=lambda: defaultdict(int))

    def speed(self, workload: str, name: str) -> float:
        return statistics.median(timing.tokens_per_second for timing in self.timings[workload][name])


def contest(subject: Contender, rivals: Sequence[Contender], names: Sequence[str], rounds: int, seed: int) -> Results:
    results, entered = Results(), {contender.name: list(names) for contender in (subject, *rivals)}
    for number in range(rounds):
        prose = Prose(weights_for("transformers"), seed + number)
        warm_up, loads = Workload(2, [[prose.take(30)], [prose.take(30)]], 8), workloads(prose)
        for contender in [subject, *rivals][:: -1 if number % 2 else 1]:
            if not entered[contender.name]:
                continue
            with started(contender) as server:
                if (held := server.health.get("cache_tokens", CACHE_TOKENS)) != CACHE_TOKENS:
                    raise RuntimeError(f"Our cache holds {held} tokens, and the peers' {CACHE_TOKENS}.")
                uvloop.run(play(warm_up, server.url, contender.extra))
                for name in entered[contender.name]:
                    timing = uvloop.run(play(loads[name], server.url, contender.extra))
                    results.timings[name][contender.name].append(timing)
                    line = f"round {number + 1}: {contender.name}, {name}: {timing.tokens_per_second:.1f} tokens/s"
                    print(line, file=sys.stderr, flush=True)
            results.peak_bytes[contender.name] = max(results.peak_bytes[contender.name], server.peak_bytes)
        if number == 0:
            for name in names:
                best = max(results.speed(name, rival.name) for rival in rivals)
                for rival in rivals:
                    if results.speed(name, rival.name) < best * _OUT_OF_REACH:
                        entered[rival.name].remove(name)
    return results
