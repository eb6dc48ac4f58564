"""A real two-node Kubernetes cluster, made of Linux namespaces and sealed off from the machine's network."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cluster.kubectl import PATH, Cluster
from tests.support.hub import Hub
from tests.support.machine import ROOT, eventually

NODES = 2
HOST = "10.200.0.1"
_CGROUPS = Path("/sys/fs/cgroup")
_HAS_CGROUP_V2 = (_CGROUPS / "cgroup.controllers").exists()
_PROGRAMS = (
    *("etcd", "kubeadm", "kube-apiserver", "kubelet", "kube-proxy", "kubectl", "helm", "coredns"),
    *("containerd", "runc", "buildah", "busybox", "iptables", "ip", "unshare", "nsenter"),
)


def missing_requirement():
    """Why this machine cannot host the cluster, or None if it can."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it takes root on Linux"
    if not _HAS_CGROUP_V2 and not (_CGROUPS / "memory").is_dir():
        return "it takes a memory cgroup"
    if missing := [name for name in _PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"these are not installed: {', '.join(missing)}"
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"]).returncode:
        return "namespaces cannot be made here"
    return None


@contextlib.contextmanager
def sandbox(hub_folder, short_clocks=False, images=("operator", "serving")):
    """Yields the cluster, with these `images` from dist/ on each node and `hub_folder` served as its Hub.

    With `short_clocks`, Kubernetes gives up a node and restarts a container sooner than it does by default.
    """
    with contextlib.ExitStack() as cleanup:
        # In /tmp for a short path: a socket's name holds about a hundred bytes.
        state = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="k8s-", dir="/tmp")))
        sleeping = ["--entrypoint", '["/busybox", "sleep", "2147483647"]']
        _make_image(state, state / "pause.tar", "localhost/pause:1", {"/busybox": shutil.which("busybox")}, sleeping)
        for node in range(1, NODES + 1):
            (state / f"node{node}").mkdir()
            cgroups = [cleanup.enter_context(_cgroup(path)) for path in _own_cgroups(f"{state.name}-{node}")]
            (state / f"node{node}/cgroups").write_text("".join(f"{path}\n" for path in cgroups))

        log = cleanup.enter_context((state / "cluster.log").open("wb"))
        isolated = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        script = [Path(__file__).with_name("control-plane"), state, str(NODES), "short" if short_clocks else "default"]
        control_plane = cleanup.enter_context(_process([*isolated, *script], log))
        cluster = Cluster(state / "super-admin.conf", root=control_plane.pid)

        def is_up():
            assert control_plane.poll() is None, (state / "cluster.log").read_text()
            if not cluster.kubeconfig.exists():
                return False
            listing = cluster.run("kubectl", "get", "nodes,serviceaccounts", check=False).stdout
            return listing.count(" Ready ") == NODES and "serviceaccount/default" in listing

        eventually(is_up, 180, 1)
        cluster.hub = cleanup.enter_context(cluster.inside(Hub, hub_folder, HOST))
        cluster.hub_endpoint = cluster.hub.url
        for image in images:
            import_archive(cluster, ROOT / f"dist/{image}.tar")
        yield cluster


@contextlib.contextmanager
def _process(command, log):
    # Killed along with the test run too, should that end without cleaning up.
    bound = ["setpriv", "--pdeathsig", "KILL", *command]
    environment = os.environ | {"PATH": PATH}
    with subprocess.Popen(
        bound, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _own_cgroups(name):
    """Beneath this process's own, so that pods stay inside its limits."""
    if _HAS_CGROUP_V2:
        # There a cgroup that holds processes cannot give controllers to its children, but for the root.
        yield _CGROUPS / name
        return
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers:
            yield Path(_CGROUPS, controllers.removeprefix("name="), path.lstrip("/"), name)


@contextlib.contextmanager
def _cgroup(path):
    path.mkdir()
    try:
        for setting in ("cpuset.cpus", "cpuset.mems"):
            if not _HAS_CGROUP_V2 and (path / setting).exists():
                (path / setting).write_text((path.parent / setting).read_text())
        yield path
    finally:
        # Busy until the last of its processes has died.
        eventually(
            lambda: (
                subprocess.run(["find", path, "-depth", "-type", "d", "-delete"], capture_output=True).returncode == 0
            )
        )


def load_image(cluster, name, files, settings):
    """Make an image of these files, each given by its path inside, and put it on every node."""
    state = cluster.kubeconfig.parent
    _make_image(state, state / "extra.tar", name, files, settings)
    import_archive(cluster, state / "extra.tar")


def import_archive(cluster, archive):
    """Put the image in this archive on every node."""
    state = cluster.kubeconfig.parent
    load = ["--namespace", "k8s.io", "images", "import", archive]
    loads = [
        subprocess.Popen(["ctr", "--address", path, *load], stdout=subprocess.DEVNULL)
        for path in state.glob("*/containerd.sock")
    ]
    assert [process.wait() for process in loads] == [0] * NODES


def _make_image(state, archive, name, files, settings):
    def buildah(*arguments):
        command = ["buildah", "--root", state / "buildah", "--storage-driver", "vfs", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    container = buildah("from", "scratch")
    for inside, file in files.items():
        buildah("copy", container, Path(file).resolve(), inside)
    buildah("config", *settings, container)
    archive.unlink(missing_ok=True)
    buildah("commit", container, f"docker-archive:{archive}:{name}")
