"""Drives one cluster with kubectl and helm. It is always named: the current context is never used."""

import ctypes
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.machine import DEV_CACHE, ROOT, eventually

PATH = os.pathsep.join([str(DEV_CACHE / "tools/bin"), os.environ["PATH"], "/usr/sbin"])


class Cluster:
    def __init__(self, kubeconfig, hub_endpoint="", network=None):
        """`network` is the file of the network namespace in which the cluster can be reached."""
        self.kubeconfig = Path(kubeconfig).absolute()
        self.hub_endpoint = hub_endpoint
        self.hub = None
        self._network = network
        self._prefix = ["nsenter", f"--net={network}"] if network else []

    def inside(self, function, *arguments):
        """Call a function on a thread in the cluster's network. The sockets and processes that it makes stay there."""

        def call():
            with open(self._network) as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def run(self, *command, document=None, check=True):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
        result = subprocess.run(
            [*self._prefix, *command],
            input=json.dumps(document) if document else "",
            cwd=ROOT,
            env=environment | {"PATH": PATH, "KUBECONFIG": str(self.kubeconfig)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 or not check, f"{command}: {result.stdout}{result.stderr}"
        return result

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def helm(self, verb, *arguments, chart="charts/modelserver", **options):
        release = (
            ["modelserver"]
            if verb == "uninstall"
            else ["modelserver", chart, "--set", f"hub.endpoint={self.hub_endpoint}"]
        )
        return self.run("helm", verb, *release, "-n", "modelserver-system", "--wait", *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, document, *arguments):
        self.kubectl("apply", "-f", "-", *arguments, document=document)

    def create(self, kind, name, *arguments, **fields):
        self.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}, *arguments)

    def pods(self, name, *arguments):
        items = self.get("pods", "-l", f"modelserver.dev/name={name}", *arguments)["items"]
        return [pod for pod in items if "deletionTimestamp" not in pod["metadata"]]

    def condition(self, name, kind, reason, *arguments):
        """Wait until the condition has this reason for the current spec, and return it."""
        seen = [None]

        def found():
            resource = seen[0] = self.get("modelserver", name, *arguments)
            wanted = {"type": kind, "reason": reason, "observedGeneration": resource["metadata"]["generation"]}
            conditions = resource.get("status", {}).get("conditions", [])
            return next((item for item in conditions if wanted.items() <= item.items()), None)

        try:
            return eventually(found, 300, 1)
        except AssertionError as error:
            error.add_note(json.dumps(seen[0].get("status"), indent=1))
            raise

    def in_client(self, script, *arguments):
        """Run a script from this folder's `clients` in another pod, and return the JSON that it prints."""
        source = Path(__file__).with_name("clients").joinpath(script).read_text()
        return json.loads(self.kubectl("exec", "-n", "default", "client", "--", "python", "-c", source, *arguments))
