"""Which models go to sleep when memory is short."""

import pytest

from modelserver_cli.local.room import Room, Sleeper, make_room

OLD = Sleeper("old", memory=4, is_busy=False, last_used_at=1)
RECENT = Sleeper("recent", memory=4, is_busy=False, last_used_at=5)
BUSY = Sleeper("busy", memory=4, is_busy=True, last_used_at=0)
WAKING = Sleeper("waking", memory=4, is_busy=False, last_used_at=0, has_just_woken=True)


@pytest.mark.parametrize(
    ("shortfall", "draining", "sleepers", "expected"),
    [
        pytest.param(0, 0, [OLD], (Room.FREE, []), id="it fits"),
        pytest.param(4, 0, [BUSY, RECENT, OLD], (Room.COMING, ["old"]), id="the longest idle goes"),
        pytest.param(9, 0, [BUSY, RECENT, OLD], (Room.COMING, ["old", "recent", "busy"]), id="a busy one goes last"),
        pytest.param(4, 4, [OLD], (Room.COMING, []), id="enough is on its way"),
        pytest.param(4, 0, [WAKING], (Room.COMING, []), id="one that has just woken first answers"),
        pytest.param(4, 0, [], (Room.LACKING, []), id="no model may sleep"),
    ],
)
def test_no_more_models_sleep_than_must(shortfall, draining, sleepers, expected):
    assert make_room(shortfall, draining, sleepers) == expected
