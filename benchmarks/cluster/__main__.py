"""`make bench-cluster ARGS=--help`"""

import argparse
import random
import sys

from benchmarks.cluster import fleet, gateway, healing, routing, siblings, simulation, streams
from benchmarks.cluster.bench import Bench, on_cluster
from benchmarks.cluster.faults import fault_run
from benchmarks.cluster.full_cache import full_cache, large_models
from benchmarks.faults.options import add_fault_options

PARTS = {
    "engine-kill": healing.engine_kill,
    "rollouts": healing.rollouts,
    "apply": healing.apply_to_ready,
    "overhead": gateway.overhead,
    "pod-kills": gateway.pod_kills,
    "waking": gateway.waking,
    "routing": routing.routing,
    "node": healing.node_loss,
}
WITHOUT_CLUSTER = {"streams": streams.open_streams, "simulation": simulation.simulation}


def show_fault_run(bench: Bench, options: argparse.Namespace) -> None:
    """Print the fault run's report, and exit if it has failed."""
    report = bench.cluster.inside(fault_run, bench, options.faults, options.seed, options.fault_seconds)
    print(f"## faults\n\n{report}", flush=True)
    if not report.has_passed:
        print(bench.cluster.kubectl("get", "pods,events"), file=sys.stderr)
        sys.exit("The fault run has failed.")


def main() -> None:
    names = [*WITHOUT_CLUSTER, "fleet", *PARTS, "full-cache", "siblings", "faults"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description="Run it on an idle machine.")
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument(
        "--per-namespace", type=int, default=fleet.MODELS_PER_NAMESPACE, help="the fleet's models in each namespace"
    )
    add_fault_options(parser, default_count=600)
    options = parser.parse_args()

    print(f"{options.rounds} rounds, seed {options.seed}. Figures are medians, with their range.\n")
    for name in (name for name in options.parts if name in WITHOUT_CLUSTER):
        print(f"## {name}\n\n{WITHOUT_CLUSTER[name](options.seed)}", flush=True)
    if "fleet" in options.parts:  # It makes clusters of its own.
        print(f"## fleet\n\n{fleet.fleet(options.seed, options.per_namespace)}", flush=True)
    if chosen := [name for name in options.parts if name not in (*WITHOUT_CLUSTER, "fleet")]:
        with on_cluster(options.rounds, options.seed) as bench:
            for name in chosen:
                if name == "faults":
                    show_fault_run(bench, options)
                elif name == "full-cache":
                    # The cluster's network does not reach the Hub.
                    print(f"## {name}\n\n{bench.cluster.inside(full_cache, bench, large_models())}", flush=True)
                elif name == "siblings":
                    result = bench.cluster.inside(siblings.second_replica, bench, siblings.download())
                    print(f"## {name}\n\n{result}", flush=True)
                else:
                    print(f"## {name}\n\n{bench.cluster.inside(PARTS[name], bench)}", flush=True)
                bench.clear()


main()
