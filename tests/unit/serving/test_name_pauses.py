"""The pauses of one of an upstream's model names."""

from modelserver_serving.backends.remote.name_pauses import NamePauses


def test_later_error_without_a_retry_after_does_not_end_a_pause():
    pauses = NamePauses()
    pauses.back_off("main", 3600)
    retry_at = pauses.retry_at("main")
    pauses.back_off("main", 0)
    assert pauses.retry_at("main") == retry_at
