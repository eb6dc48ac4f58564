"""`make bench-cluster ARGS=--help`"""

import argparse
import random

from benchmarks.cluster import fleet, gateway, healing, routing, simulation, streams
from benchmarks.cluster.bench import on_cluster

PARTS = {
    "engine-kill": healing.engine_kill,
    "rollouts": healing.rollouts,
    "apply": healing.apply_to_ready,
    "overhead": gateway.overhead,
    "pod-kills": gateway.pod_kills,
    "waking": gateway.waking,
    "routing": routing.routing,
    "node": healing.node_loss,
    "fleet": fleet.fleet,
}
WITHOUT_CLUSTER = {"streams": streams.open_streams, "simulation": simulation.simulation}


def main() -> None:
    names = [*WITHOUT_CLUSTER, *PARTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cluster", description="Run it on an idle machine.")
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()

    print(f"{options.rounds} rounds, seed {options.seed}. Figures are medians, with their range.\n")
    for name in (name for name in options.parts if name in WITHOUT_CLUSTER):
        print(f"## {name}\n\n{WITHOUT_CLUSTER[name](options.seed)}", flush=True)
    if chosen := [name for name in options.parts if name in PARTS]:
        with on_cluster(options.rounds, options.seed) as bench:
            for name in chosen:
                print(f"## {name}\n\n{bench.cluster.inside(PARTS[name], bench)}", flush=True)
                bench.clear()


main()
