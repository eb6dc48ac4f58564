import sys

import pytest

from modelserver_cli.entrypoints.adapter_watch import AdapterWatch

FETCH = """
import pathlib, sys, time
order = pathlib.Path(sys.argv[1]).read_text()
time.sleep(600 if order == "hang" else 0)
sys.exit(order == "fail")
"""


@pytest.fixture
def file(tmp_path):
    return tmp_path / "adapters.json"


@pytest.fixture
def watch(file):
    return AdapterWatch(file, [sys.executable, "-c", FETCH, file])


def fetches_at(watch, now):
    """Poll, and return whether that has started a fetch, which is then left to end."""
    watch.poll(now)
    if watch._child is None:
        return False
    watch._child.wait()
    watch.poll(now)
    return True


def test_nothing_runs_without_a_list_and_a_list_is_fetched_once(watch, file):
    assert not fetches_at(watch, 0)
    file.write_text("good")
    assert [now for now in (1, 2, 9999) if fetches_at(watch, now)] == [1]


def test_failure_is_tried_again_ever_more_rarely(watch, file):
    file.write_text("fail")
    assert [now for now in range(100) if fetches_at(watch, now)] == [0, 10, 30, 70]


def test_edit_does_not_wait_for_a_download_that_hangs(watch, file):
    file.write_text("hang")
    watch.poll(0)
    hanging = watch._child
    file.write_text("good")
    assert fetches_at(watch, 1)
    assert hanging.returncode < 0
