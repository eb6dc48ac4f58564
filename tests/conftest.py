import signal

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Hypothesis also draws from the constants in every imported module of ours, so its examples would depend on which tests
# the process has run before. It has no setting for that.
providers._get_local_constants = lambda: providers._local_constants

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_FOLDERS = ("unit", "kernels", "chart", "model", "agents", "cluster", "upgrade", "release")
_FOLDER_MARKS = {
    "chart": pytest.mark.slow,
    "agents": pytest.mark.slow,
    "cluster": pytest.mark.cluster,
    "upgrade": pytest.mark.upgrade,
    "release": pytest.mark.release,
}


def pytest_addoption(parser):
    parser.addoption("--kubeconfig", help="Run the cluster tests on this cluster instead of starting one.")
    parser.addoption("--hub-endpoint", default="", help="A Hub mirror for the pods of that cluster.")


def _folder(item):
    return item.path.relative_to(item.config.rootpath).parts[1]


def pytest_itemcollected(item):
    if mark := _FOLDER_MARKS.get(_folder(item)):
        item.add_marker(mark)


def pytest_collection_modifyitems(items):
    """The quickest folder goes first."""
    items.sort(key=lambda item: _FOLDERS.index(_folder(item)))
