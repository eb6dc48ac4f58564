import os
import subprocess

import pytest

from tests.cluster.sandbox.lifecycle import HOST, missing_requirement
from tests.support.machine import ROOT, unavailable


@pytest.fixture(scope="session")
def registry():
    """The registry that dist/release has been built for. It lies in the test cluster's network."""
    if missing := missing_requirement():
        unavailable(f"This machine cannot host the test cluster: {missing}.")
    name = f"{HOST}:5000/team"
    environment = os.environ | {"ARCHITECTURES": "amd64 arm64", "CUDA": ""}
    subprocess.run(["scripts/release", "build", name], cwd=ROOT, env=environment, check=True)
    return name
