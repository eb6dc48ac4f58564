import pytest

from modelserver_core.kube import kopf_watcher
from tests.support.api_server import FakeApiServer


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setattr(kopf_watcher, "RETRY_SECONDS", 0.02)
    async with FakeApiServer() as server:
        yield server
