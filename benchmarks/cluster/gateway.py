"""What the gateway adds to a request, and what it saves."""

import asyncio
import statistics
import time

import aiohttp

from benchmarks.client import ask, play
from benchmarks.cluster.bench import SYSTEM, Bench, ask_once, question, spread
from benchmarks.cluster.healing import ON_ONE_NODE, READY
from benchmarks.report import table
from benchmarks.workloads import workloads
from tests.support.machine import eventually
from tests.support.traffic import Traffic


def overhead(bench: Bench) -> str:
    urls, rows = (bench.deploy(), bench.gateway), []

    async def first_tokens() -> list[float]:
        """Of a prompt that is cached, taking turns, on connections that stay open."""
        times: list[list[float]] = [[], []]
        async with aiohttp.ClientSession() as session:
            for turn in range(200):
                stream = await ask(session, question("Hello", 1) | {"temperature": 0}, urls[turn % 2])
                times[turn % 2].append(1000 * (stream.arrivals[0] - stream.began))
        return [statistics.median(values) for values in times]

    for number in range(bench.rounds):
        direct, through = asyncio.run(first_tokens())
        speeds = {
            url: asyncio.run(play(workloads(bench.prose)["batch"], url, {"model": "test", "ignore_eos": True}))
            for url in (urls[::-1] if number % 2 else urls)
        }
        rows.append((direct, through - direct, speeds[urls[1]].tokens_per_second / speeds[urls[0]].tokens_per_second))
    header = ["first token direct, ms", "added by the gateway, ms", "throughput over direct, 8 clients"]
    return table(header, [map(spread, zip(*rows, strict=True))])


def pod_kills(bench: Bench) -> str:
    service, cluster, rows = bench.deploy(replicas=2), bench.cluster, []
    for name, url, kills in (("gateway", bench.gateway, 20), ("plain Service", service, 3)):
        with Traffic(url, 8, tokens=96) as traffic:
            for _ in range(kills):
                oldest = min(cluster.pods("test"), key=lambda pod: pod["metadata"]["creationTimestamp"])
                cluster.kill(oldest)
                cluster.kubectl("wait", "--for=delete", "pod", oldest["metadata"]["name"], "--timeout=2m")
                bench.settle()
                traffic.flows()
        log = cluster.kubectl("logs", "--tail=-1", "-l", "app.kubernetes.io/name=modelserver-gateway", *SYSTEM)
        rows.append([name, kills, traffic.whole, log.count("lost its replica") * (url != service), len(traffic.lost)])
    return table(["through", "kills", "whole answers", "failovers", "lost or garbled"], rows)


def waking(bench: Bench) -> str:
    cluster, body, rows = bench.cluster, question("Hello", 1) | {"temperature": 0}, []
    bench.deploy(autoscaling={"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 3}, pod=ON_ONE_NODE)
    plain, gateway = bench.plain_copy(), bench.gateway
    plain["spec"]["replicas"] = 0
    cluster.apply(plain)
    for _ in range(bench.rounds):
        eventually(lambda: not cluster.get("pods")["items"], 120, 1)
        with bench.watching("pods", f"{READY} {{.status.podIP}}") as pods:
            cluster.kubectl("scale", "deployment/plain", "--replicas=1")
            began = time.perf_counter()
            address = next(line.split()[1] for line in pods if line.startswith("True"))
            theirs = ask_once(f"http://{address}:8000", body).arrivals[0] - began
        cluster.kubectl("scale", "deployment/plain", "--replicas=0")
        eventually(lambda: not cluster.get("pods")["items"], 120, 1)
        stream = ask_once(gateway, body)
        rows.append((ours := stream.arrivals[0] - stream.began, theirs, ours - theirs))
    header = ["from zero to first token, s", "the pod's own start and first token, s", "difference, s"]
    return table(header, [map(spread, zip(*rows, strict=True))])
