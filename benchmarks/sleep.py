"""Three sleeping models under `run`: their memory, and a wake-up against starting llama-server."""

import json
import time
from pathlib import Path

import aiohttp
import uvloop

from benchmarks.client import ask
from benchmarks.peers import llama_servers
from benchmarks.recovery import spread, start_to_first_token
from benchmarks.report import table
from benchmarks.servers import BIN, OURS, SPECS, Contender, Running, started, weights_for

_AUTOSCALING = {"minReplicas": 0, "maxReplicas": 1, "idleSeconds": 1}
_REQUEST = {"model": "first", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
# Long enough for a model to fall asleep, and for the machine to be idle again.
_PAUSE_SECONDS = 6


def sleep(rounds: int, llama_server: Path | None) -> str:
    [rival] = llama_servers(weights_for("llama-cpp"), [""], program=llama_server)
    start_to_first_token(rival, _REQUEST)  # Brings the program and the file into the page cache.
    ours, theirs, megabytes = [], [], []
    with started(_three_sleepers(), None) as server:
        uvloop.run(_wake_to_first_token(server))
        for _ in range(rounds):
            time.sleep(_PAUSE_SECONDS)
            if uvloop.run(_awake_models(server)):
                raise RuntimeError("A model has not gone to sleep.")
            megabytes.append(server.memory() / 1e6)
            theirs.append(start_to_first_token(rival, _REQUEST))
            ours.append(uvloop.run(_wake_to_first_token(server)))
    ratios = [our_seconds / their_seconds for our_seconds, their_seconds in zip(ours, theirs, strict=True)]
    header = ["MB asleep (at most 150)", "wake to first token, s", "llama-server's start to first token, s"]
    return table([*header, "ratio (at most 1.5)"], [[f"{max(megabytes):.0f}", *map(spread, (ours, theirs, ratios))]])


def _three_sleepers() -> Contender:
    spec = SPECS["llama-cpp"] | {"autoscaling": _AUTOSCALING}
    common = {"apiVersion": "modelserver.dev/v1alpha1", "kind": "ModelServer", "spec": spec}
    manifests = [json.dumps(common | {"metadata": {"name": name}}) for name in ("first", "second", "third")]
    return Contender(OURS, [str(BIN / "modelserver"), "run", "-"], {}, stdin="\n---\n".join(manifests))


async def _wake_to_first_token(server: Running) -> float:
    async with aiohttp.ClientSession(server.url) as session:
        began = time.perf_counter()
        return (await ask(session, _REQUEST)).arrivals[0] - began


async def _awake_models(server: Running) -> int:
    async with aiohttp.ClientSession(server.url) as session, session.get("/api/ps") as response:
        return len((await response.json())["models"])
