"""The ways in which an upstream can fail. A request that an upstream rightly rejects is a RequestError instead."""


class UpstreamError(Exception):
    """The upstream failed, so another may do better. The message contains no API key."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        is_timeout: bool = False,
        quote: str = "",
        is_in_answer: bool = False,
    ) -> None:
        super().__init__(f"{message}: {quote}" if quote else message)
        self.summary = message
        """The message without the upstream's own words, which may repeat a prompt. Other clients see only this."""
        self.status = status
        """The HTTP status, if the error is one that the upstream answered with."""
        self.is_timeout = is_timeout
        self.may_be_one_models = is_in_answer or status == 403 or status == 429 or (status or 0) >= 500
        """Whether the upstream itself has answered, so that its other models may well work."""

    @property
    def is_rate_limit(self) -> bool:
        return self.status == 429


class BadResponseError(Exception):
    """A response breaks the protocol or reports an error.

    `quote` is what the upstream said, API key included. `UpstreamClient` redacts it and raises an UpstreamError.
    """

    def __init__(self, message: str, quote: str = "") -> None:
        super().__init__(message)
        self.quote = quote


class StreamTimeoutError(Exception):
    """A stream has sent no data for too long, though it may have sent SSE comments."""
