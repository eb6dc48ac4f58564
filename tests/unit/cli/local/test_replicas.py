"""When `run` tries a replica again, and when it gives up."""

import pytest

from modelserver_cli.local.replicas import restart_delay


@pytest.mark.parametrize(
    ("failed_starts", "has_been_ready", "another_is_serving", "delay"),
    [
        pytest.param(1, False, False, None, id="it has never loaded"),
        pytest.param(1, False, True, 0, id="it has never loaded, but another replica has"),
        pytest.param(1, True, False, 0, id="one failed restart"),
        pytest.param(4, True, False, 3, id="several"),
        pytest.param(5, True, False, None, id="the model no longer loads"),
        pytest.param(500, True, True, 30, id="another replica keeps the model in service"),
    ],
)
def test_restart_delay_grows_and_only_a_model_that_cannot_load_is_given_up(
    failed_starts, has_been_ready, another_is_serving, delay
):
    assert restart_delay(failed_starts, has_been_ready, another_is_serving) == delay
