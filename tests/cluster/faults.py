"""Makes the real engine misbehave inside a pod, through a `sitecustomize` module on a ConfigMap."""

_HOOK = """
import os, sys
if "modelserver_serving.engine.process" in sys.orig_argv:
    # /tmp outlives a container, and not its pod.
    if os.path.exists("/tmp/broken"):
        os.write(2, b"kernel.c:7: ASSERT(rows > 0) failed\\n")
        os.abort()
    ballast = b"x" * (int(os.environ.get("BALLAST_MIB", 0)) * 2**20)
"""


def hooked(cluster, namespace, ballast_mib=0):
    """A value for `spec.pod`."""
    cluster.create("ConfigMap", "hook", *namespace, data={"sitecustomize.py": _HOOK})
    return {
        "env": [{"name": "PYTHONPATH", "value": "/hook"}, {"name": "BALLAST_MIB", "value": str(ballast_mib)}],
        "volumes": [{"name": "hook", "configMap": {"name": "hook"}}],
        "volumeMounts": [{"name": "hook", "mountPath": "/hook"}],
    }
