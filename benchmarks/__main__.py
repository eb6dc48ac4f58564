"""`make bench ARGS=--help`"""

import argparse
import os
import random
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import footprint, peers, report
from benchmarks.adapters import adapters
from benchmarks.contest import Results, contest
from benchmarks.downloading import download
from benchmarks.estimates import estimates
from benchmarks.fairness import fairness
from benchmarks.faults.local import local_target
from benchmarks.faults.options import add_fault_options
from benchmarks.faults.run import run_faults
from benchmarks.images import images
from benchmarks.parking import parking
from benchmarks.quality import quality
from benchmarks.random_model import random_8b_llama
from benchmarks.recovery import recovery
from benchmarks.servers import DEV_CACHE, MODELS, OURS, ours, serving, weights_of
from benchmarks.sharding import sharding
from benchmarks.sleep import sleep
from benchmarks.speech import speech
from benchmarks.steps import steps
from benchmarks.tool_calls import tool_calls
from modelserver_kernels import INSTRUCTION_SET_VARIABLE

PARTS = (
    *("llama-cpp", "steps", "quality", "transformers", "speculation", "sharding", "adapters", "images", "speech"),
    *("start-up", "sleep", "memory", "download", "estimates", "recovery", "fairness", "parking", "tool-calls"),
    "faults",
)
WORKLOADS = ("single", "3 clients", "batch", "shared", "turns", "long")
_QUICK = {
    "parts": ["llama-cpp"],
    "models": ["1.7B-Q4_K_M", "135M-Q8_0"],
    "workloads": ["single", "3 clients", "batch", "shared"],
    "settings": ["-np 1@single,shared", "-np 8@3 clients,batch"],
    "rounds": 1,
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Run it on an otherwise idle machine.")
    add = parser.add_argument
    add("--quick", action="store_true", help="one short round against llama-server: ten minutes on two cores")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--models", nargs="+", choices=MODELS, default=list(MODELS), help="for the parts that run on llama.cpp")
    add("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    add("--rounds", type=int, default=3)
    add("--seed", type=int, default=random.randrange(10**6), help="default: new prompts on each run")
    add(
        "--setting",
        dest="own_settings",
        action="append",
        metavar="FLAGS[@WORKLOAD,...]",
        help="try llama-server with these flags, in place of the usual ones; may be repeated",
    )
    add(
        "--peer",
        action="append",
        default=[],
        metavar="'PROGRAM [FLAGS]'",
        help="one more server that takes llama-server's --model, --threads, --ctx-size, --host and --port",
    )
    add("--llama-server", type=Path, metavar="PATH", help="use this llama-server, instead of building one")
    add_fault_options(parser, default_count=500)
    add("--avx2", action="store_true", help="hold our kernels and llama-server to AVX2")
    add("--chart", type=Path, help="draw the ratios into this file")
    parser.set_defaults(settings=peers.LLAMA_SERVER_SETTINGS)
    if parser.parse_args().quick:
        parser.set_defaults(**_QUICK)
    return parser.parse_args()


def against_llama_server(model: str, options: argparse.Namespace) -> Results:
    file = weights_of(MODELS[model])
    rivals = peers.llama_servers(file, options.own_settings or options.settings, options.avx2, options.llama_server)
    rivals += [peers.other_server(command, file) for command in options.peer]
    return contest(serving(OURS, MODELS[model]), rivals, options.workloads, options.rounds, options.seed)


def against_transformers(options: argparse.Namespace) -> Results:
    names = [name for name in options.workloads if name != "long"]
    return contest(ours("transformers"), peers.transformers_servers(), names, options.rounds, options.seed)


def speculation(options: argparse.Namespace) -> str:
    tables = []
    for model in options.models:
        without = serving("speculation off", MODELS[model] | {"engine": {"speculation": False}})
        results = contest(
            serving(OURS, MODELS[model]), [without], ("copy", "single", "batch"), options.rounds, options.seed
        )
        tables.append(f"{model}\n\n{report.summary(results)}")
    return "\n".join(tables)


def show_fault_run(options: argparse.Namespace) -> None:
    """Print the fault run's report, and exit if it has failed."""
    log = DEV_CACHE / f"bench-faults-{options.seed}.log"
    with local_target(log) as target:
        outcome = run_faults(target, options.faults, options.seed, options.fault_seconds)
    print(f"## faults\n\n{outcome}", flush=True)
    if not outcome.has_passed:
        sys.exit(f"The fault run has failed. The server's log is {log}")


def main() -> None:
    options, contests = parse_options(), {}
    if options.avx2:
        os.environ[INSTRUCTION_SET_VARIABLE] = "avx2"

    def show_contest(title: str, results: Results) -> None:
        contests[title] = results
        print(f"## {title}\n\n{report.summary(results)}\n{report.details(results)}", flush=True)
        if options.chart:
            report.draw(contests, options.chart)

    def files() -> dict[str, Path]:
        return {model: weights_of(MODELS[model]) for model in options.models} | {"random 8B Q4_K_M": random_8b_llama()}

    tables: dict[str, Callable[[], str]] = {
        "steps": lambda: steps(files()),
        "quality": lambda: quality(options.models),
        "speculation": lambda: speculation(options),
        "sharding": lambda: sharding(options.rounds, options.seed, options.llama_server),
        "adapters": lambda: adapters(options.models, options.rounds, options.seed, options.llama_server),
        "images": lambda: images(options.rounds, options.seed, options.llama_server),
        "speech": speech,
        "start-up": lambda: footprint.start_up(options.models, options.rounds, options.llama_server),
        "sleep": lambda: sleep(options.rounds, options.llama_server),
        "memory": lambda: footprint.memory(options.seed),
        "download": lambda: download(options.rounds),
        "estimates": lambda: estimates(options.seed),
        "recovery": lambda: recovery(options.models, options.rounds, options.seed, options.llama_server),
        "fairness": lambda: fairness(options.models, options.seed),
        "parking": lambda: parking(options.models, options.seed, options.llama_server),
        "tool-calls": lambda: tool_calls(options.models, options.seed),
    }
    print(f"{options.rounds} rounds, seed {options.seed}. In a pair of figures, ours comes first.\n")
    for part in options.parts:
        if part == "llama-cpp":
            for model in options.models:
                show_contest(model, against_llama_server(model, options))
        elif part == "transformers":
            show_contest("transformers backend", against_transformers(options))
        elif part == "faults":
            show_fault_run(options)
        else:
            print(f"## {part}\n\n{tables[part]()}", flush=True)


main()
