"""`make bench ARGS=--help`"""

import argparse
import random
from pathlib import Path

from benchmarks import footprint, report
from benchmarks.contest import contest
from benchmarks.downloading import download
from benchmarks.estimates import estimates
from benchmarks.servers import SPECS, ours, peers
from benchmarks.sharding import sharding

PARTS = (*SPECS, "speculation", "sharding", "start-up", "memory", "download", "estimates")
WORKLOADS = ("single", "3 clients", "batch", "shared", "turns")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run it on an otherwise idle machine.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: new prompts on each run")
    parser.add_argument("--chart", type=Path, help="draw the ratios into this file")
    options = parser.parse_args()

    print(f"{options.rounds} rounds, seed {options.seed}. In a pair of figures, ours comes first.\n")
    contests = {}
    for part in options.parts:
        if part in SPECS:
            results = contests[part] = contest(ours(part), peers(part), options.workloads, options.rounds, options.seed)
            text = f"{report.summary(results)}\n{report.details(results)}"
            if options.chart:
                report.draw(contests, options.chart)
        elif part == "speculation":
            without = ours("llama-cpp", "speculation off", engine={"speculation": False})
            names = ("copy", "single", "batch")
            text = report.summary(contest(ours("llama-cpp"), [without], names, options.rounds, options.seed))
        elif part == "sharding":
            text = sharding(options.rounds, options.seed)
        elif part in ("start-up", "download"):
            text = (footprint.start_up if part == "start-up" else download)(options.rounds)
        else:
            text = (footprint.memory if part == "memory" else estimates)(options.seed)
        print(f"## {part}\n\n{text}", flush=True)


main()
