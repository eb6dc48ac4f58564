"""The child processes of `run`: what they are told, when they are restarted, and that none is left behind."""

import contextlib
import signal
import sys

import psutil
import pytest

from modelserver_core.protocol import credentials, internal
from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.scripted_engine import script
from tests.support.scripted_server import scripted


def replicas(server):
    return psutil.Process(server.process.pid).children()


def successor(server, known):
    """Wait for a replica that is not among `known`, and for its engine to begin loading."""
    [replica] = eventually(lambda: set(replicas(server)) - set(known))
    eventually(replica.children)
    return replica


def url_of(replica):
    [address] = {connection.laddr for connection in replica.net_connections() if connection.status == "LISTEN"}
    return internal.url(*address)


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def gate(tmp_path):
    """Engines load only while this file exists, and fail with its text if it has any."""
    file = tmp_path / "gate"
    file.touch()
    return file


@pytest.mark.slow
def test_replica_that_is_killed_while_it_loads_again_gets_another_try(gate):
    with scripted(env={"GATE": str(gate)}, replicas=2) as server:
        first, healthy = replicas(server)
        gate.unlink()
        first.kill()
        second = successor(server, [first, healthy])
        second.kill()
        third = successor(server, [first, second, healthy])
        assert server.chat(script("from the other")).choices[0].message.content == "from the other"

        gate.touch()
        healthy.kill()
        assert server.chat(script("still here")).choices[0].message.content == "still here"
        assert third.is_running()


def test_model_that_cannot_load_ends_the_command_with_its_reason(gate):
    gate.write_text("These weights are broken")
    with scripted(env={"GATE": str(gate)}, replicas=2, ready=False) as server:
        assert server.process.wait(120) == 1
        assert "These weights are broken" in server.log
        assert "default/test did not start" in server.log


@pytest.mark.parametrize("ending", [pytest.param(signal.SIGTERM, marks=pytest.mark.slow), signal.SIGKILL])
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a frozen process of its parent's end")
def test_frozen_replica_and_engine_do_not_outlive_the_command(ending):
    with scripted(replicas=2) as server:
        children = psutil.Process(server.process.pid).children(recursive=True)
        replica = replicas(server)[0]
        for process in (replica, *replica.children()):
            process.suspend()
        server.process.send_signal(ending)
        try:
            eventually(lambda: all(has_ended(child) for child in children), 30)
        finally:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()


@pytest.mark.slow
def test_replicas_get_only_a_digest_and_the_manifests_uid_opens_nothing():
    other = manifest("other")
    other["metadata"]["uid"] = "known-uid"
    with scripted(beside=[other]) as server:
        # A replica learns it after its start, so only its engine's environment shows it.
        digests = {replica.children()[0].environ()[credentials.DIGEST_VARIABLE] for replica in replicas(server)}
        assert len(digests) == 2, "each model has a credential of its own"
        for replica in replicas(server):
            headers = {internal.TOKEN_HEADER: internal.peer_token("known-uid")}
            assert server.http.get(url_of(replica) + internal.LOAD_PATH, headers=headers).status_code == 404
