"""The cluster that the parts share. They run inside its network."""

import asyncio
import contextlib
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.client import Stream, ask
from benchmarks.servers import weights_for
from benchmarks.workloads import Prose
from tests.cluster.kubectl import PATH
from tests.cluster.sandbox.lifecycle import sandbox
from tests.support.manifests import manifest
from tests.support.traffic import reachable

SYSTEM = ("-n", "modelserver-system")
# One core each, so that two replicas fit the machine.
_MODEL = {
    "model": "org/gguf",
    "resources": {"requests": {"cpu": "100m"}},
    "engine": {"threads": 1},
    "rollout": {"soakSeconds": 0},
}


@dataclass(frozen=True)
class Bench:
    cluster: Any
    rounds: int
    prose: Prose

    def apply(self, **spec: Any) -> None:
        self.cluster.apply(manifest(**_MODEL | spec))

    def deploy(self, **spec: Any) -> str:
        """Returns the address of the model's Service."""
        self.apply(**spec)
        self.settle()
        return str(reachable(self.cluster.address("test")))

    def settle(self) -> None:
        self.cluster.condition("test", "Progressing", "UpToDate")

    @property
    def gateway(self) -> str:
        return str(self.cluster.address("modelserver-gateway", *SYSTEM))

    def plain_copy(self) -> dict[str, Any]:
        """What one would write by hand: a Deployment of the very same pod."""
        template = self.cluster.get("deployment/test")["spec"]["template"]
        template["metadata"]["labels"] = labels = {"app": "plain"}
        body = {"selector": {"matchLabels": labels}, "template": template}
        return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "plain"}, "spec": body}

    @contextlib.contextmanager
    def watching(self, kind: str, fields: str) -> Iterator[Iterator[str]]:
        """A line of these JSONPath fields for each change. Polling would take the processor from what is timed."""
        command = ["kubectl", "get", kind, "--watch", "-o", f'jsonpath={fields}{{"\\n"}}']
        environment = {
            "PATH": PATH,
            "KUBECONFIG": str(self.cluster.kubeconfig),
            "HOME": str(self.cluster.kubeconfig.parent),
        }
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            try:
                time.sleep(1)
                yield map(str.strip, process.stdout)
            finally:
                process.kill()

    def clear(self) -> None:
        self.cluster.kubectl("delete", "modelservers,deployments", "--all", "--cascade=foreground")


@contextlib.contextmanager
def on_cluster(rounds: int, seed: int) -> Iterator[Bench]:
    with tempfile.TemporaryDirectory() as folder, sandbox(Path(folder)) as cluster:
        cluster.hub.add("org/gguf", {"model.gguf": weights_for("llama-cpp")})
        cluster.helm("install", "--create-namespace", "--set", "nodeCache.enabled=true")
        yield Bench(cluster, rounds, Prose(weights_for("transformers"), seed))


def question(text: str, tokens: int) -> dict[str, Any]:
    return {"model": "test", "messages": [{"role": "user", "content": text}], "max_tokens": tokens, "ignore_eos": True}


def ask_once(url: str, body: dict[str, Any]) -> Stream:
    async def once() -> Stream:
        async with aiohttp.ClientSession(url) as session:
            return await ask(session, body)

    return asyncio.run(once())


def spread(values: Sequence[float], digits: int = 2) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"
