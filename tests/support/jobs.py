"""Drives a scheduler in the test's own process."""

from modelserver_serving.engine import messages as m
from modelserver_serving.engine.job import Job


class RecordingJob(Job):
    """Keeps the logits of each token that it generates."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rows = []

    @property
    def output(self):
        return self.tokens[len(self.request.prompt) :]

    def _generate_token(self, row):
        self.rows.append(row.copy())
        return super()._generate_token(row)


def run_jobs(scheduler, jobs):
    """Run the jobs together to their end, and return the cached tokens of each."""
    for job in jobs:
        scheduler.add(job)
    events = []
    while not scheduler.is_idle:
        events += scheduler.step()
    assert not [event for event in events if isinstance(event, m.RequestFailed)]
    return [event.cached_tokens for event in events if isinstance(event, m.Started)]


def logit_error(job, expected):
    """Return the largest difference in any step's logits, as a share of their range."""
    return (abs(job.rows - expected).max(axis=1) / (expected.max(axis=1) - expected.min(axis=1))).max()
