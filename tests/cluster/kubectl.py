"""Drives one cluster with kubectl and helm. It is always named: the current context is never used."""

import contextlib
import ctypes
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support.machine import DEV_CACHE, ROOT, eventually

PATH = os.pathsep.join([str(DEV_CACHE / "tools/bin"), os.environ["PATH"], "/usr/sbin"])
SYSTEM = ("-n", "modelserver-system")


class Cluster:
    def __init__(self, kubeconfig, hub_endpoint="", root=None):
        """`root` is the id of the sandbox's first process, in whose network namespace the cluster can be reached."""
        self.kubeconfig = Path(kubeconfig).absolute()
        self.hub_endpoint = hub_endpoint
        self.hub = None
        self._root = root
        self._network = f"/proc/{root}/ns/net"
        self._prefix = ["nsenter", f"--net={self._network}"] if root else []

    @property
    def is_sandbox(self):
        return self._root is not None

    def to_json(self):
        return json.dumps([str(self.kubeconfig), self.hub_endpoint, self._root])

    @classmethod
    def from_json(cls, text):
        return cls(*json.loads(text))

    def processes(self, text, pod=None):
        """The sandbox's processes that have this text in their command."""
        found = []
        for process in psutil.Process(self._root).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if text in " ".join(process.cmdline()) and pod in (None, process.environ().get("HOSTNAME")):
                    found.append(process)
        return found

    def engine(self, pod):
        return eventually(lambda: self.processes("engine.process", pod))[0]

    def kill(self, pod):
        """With no chance to finish anything, and no restart in place."""
        for process in self.processes("modelserver serve", pod["metadata"]["name"]):
            process.kill()
        self.kubectl(
            "delete", "pod", pod["metadata"]["name"], "-n", pod["metadata"]["namespace"], "--now", "--wait=false"
        )

    @contextlib.contextmanager
    def without_node(self, node):
        """It goes silent, as when its power fails."""
        self.run("ip", "link", "set", node, "down")
        try:
            yield
        finally:
            self.run("ip", "link", "set", node, "up")
            self.kubectl("wait", "node", node, "--for=condition=Ready", "--timeout=3m")
            eventually(lambda: not self.get("node", node)["spec"].get("taints"), 120, 1)

    @contextlib.contextmanager
    def without_api(self):
        (away := self.kubeconfig.with_name("api-away")).touch()
        try:
            [server] = self.processes("kube-apiserver --etcd")
            server.kill()
            yield
        finally:
            away.unlink()
            eventually(lambda: self.kubectl("get", "--raw", "/readyz", check=False) == "ok", 120, 0.5)

    def address(self, service, *arguments):
        """A Service's address for calls from `inside`."""
        return "http://" + self.get("service", service, *arguments)["spec"]["clusterIP"]

    def patch(self, name, *arguments, **spec):
        self.kubectl("patch", "modelserver", name, "--type=merge", "-p", json.dumps({"spec": spec}), *arguments)

    def events(self, name, *arguments):
        about = f"--field-selector=involvedObject.kind=ModelServer,involvedObject.name={name}"
        return [(item["reason"], item["message"]) for item in self.get("events", about, *arguments)["items"]]

    def inside(self, function, *arguments):
        """Call a function on a thread in the cluster's network. The sockets and processes that it makes stay there."""

        def call():
            with open(self._network) as network:
                assert ctypes.CDLL(None).setns(network.fileno(), 0) == 0
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(call).result()

    def _environment(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")}
        return inherited | {"PATH": PATH, "KUBECONFIG": str(self.kubeconfig)}

    def run(self, *command, document=None, check=True):
        result = subprocess.run(
            [*self._prefix, *command],
            input=json.dumps(document) if document else "",
            cwd=ROOT,
            env=self._environment(),
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0 or not check, f"{command}: {result.stdout}{result.stderr}"
        return result

    @contextlib.contextmanager
    def in_background(self, *command):
        """Runs a command until the block ends, and yields its process."""
        options = {"env": self._environment(), "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*self._prefix, *command], **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def kubectl(self, *arguments, **options):
        return self.run("kubectl", *arguments, **options).stdout

    def helm(self, verb, *arguments, chart="charts/modelserver", **options):
        release = (
            ["modelserver"]
            if verb == "uninstall"
            else ["modelserver", chart, "--set", f"hub.endpoint={self.hub_endpoint}"]
        )
        return self.run("helm", verb, *release, *SYSTEM, "--wait", *arguments, **options)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, document, *arguments):
        self.kubectl("apply", "-f", "-", *arguments, document=document)

    def create(self, kind, name, *arguments, **fields):
        self.apply({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields}, *arguments)

    def define(self, group, kind, versions=("v1",), scope="Namespaced"):
        """Adds someone else's kind to the cluster, as a CRD that takes any content."""
        plural = kind.lower().replace("class", "classe").replace("policy", "policie") + "s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        version = {"served": True, "schema": schema, "subresources": {"status": {}}}
        spec = {"group": group, "scope": scope, "names": {"kind": kind, "plural": plural}}
        spec["versions"] = [version | {"name": name, "storage": name == versions[0]} for name in versions]
        metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
        self.apply(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": metadata,
                "spec": spec,
            }
        )
        eventually(lambda: self.run("kubectl", "get", metadata["name"], check=False).returncode == 0, 30, 0.3)
        return metadata["name"]

    def operator_log(self):
        return self.kubectl("logs", self.leader(), *SYSTEM)

    def create_volume(self, folder, storage_class, mode, kind="local"):
        """Makes a PersistentVolume on a new folder, which every node of the sandbox can reach."""
        folder.mkdir()
        anywhere = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}
        spec = {
            "accessModes": [mode],
            "storageClassName": storage_class,
            "capacity": {"storage": "9Gi"},
            kind: {"path": str(folder)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [anywhere]}},
        }
        self.create("PersistentVolume", storage_class, spec=spec)

    def pods(self, name, *arguments):
        items = self.get("pods", "-l", f"modelserver.dev/name={name}", *arguments)["items"]
        return [pod for pod in items if "deletionTimestamp" not in pod["metadata"]]

    def pod_names(self, name, *arguments):
        return {pod["metadata"]["name"] for pod in self.pods(name, *arguments)}

    def condition(self, name, kind, reason, *arguments):
        """Wait until the condition has this reason for the current spec, and return it."""
        watch = ["kubectl", "get", "modelserver", name, "--watch", "-o", 'jsonpath={@}{"\\n"}', *arguments]
        resource = {}
        with self.in_background(*watch, "--request-timeout=300s") as process:
            for line in process.stdout:
                resource = json.loads(line)
                wanted = {"type": kind, "reason": reason, "observedGeneration": resource["metadata"]["generation"]}
                for condition in resource.get("status", {}).get("conditions", []):
                    if wanted.items() <= condition.items():
                        return condition
        status = json.dumps(resource.get("status"), indent=1)
        raise AssertionError(
            f"{name} never had {kind}: {reason}\n{status}\n{self.kubectl('get', 'pods,events', *arguments)}"
        )

    def leader(self):
        """The name of the operator pod that holds the lease."""
        return self.get("lease/modelserver-operator", *SYSTEM)["spec"].get("holderIdentity")

    def in_client(self, script, *arguments):
        """Run a script from this folder's `clients` in another pod, and return the JSON that it prints."""
        source = Path(__file__).with_name("clients").joinpath(script).read_text()
        return json.loads(self.kubectl("exec", "-n", "default", "client", "--", "python", "-c", source, *arguments))
