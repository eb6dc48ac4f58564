"""Checks that a request fits the local model and one replica's memory. It does no I/O."""

from collections.abc import Collection, Sequence

from modelserver_core.protocol.errors import RequestError
from modelserver_core.spec.resource import Spec
from modelserver_serving.backends.base import Prompt, first_not_none
from modelserver_serving.chat.request import Options

_MAX_CHOICES = 2048
MAX_PROMPT_TOKENS = 2**22
_MAX_LOGPROBS = 2_000_000


def check_request(
    prompts: Sequence[Prompt], options: Options, spec: Spec, context_length: int, vocabulary_size: int
) -> None:
    """Raise RequestError if the engine cannot run the request, or if its reply could be too large."""
    check_choice_count(prompts, options)
    if sum(len(prompt.tokens) for prompt in prompts) * options.n > MAX_PROMPT_TOKENS:
        raise too_many_prompt_tokens()
    for prompt in prompts:
        if not prompt.images:  # A prompt with images comes from our own tokenizer, and has negative ids for them.
            _check_token_ids(prompt.tokens, vocabulary_size, "prompt")
    _check_token_ids(options.logit_bias, vocabulary_size, "logit_bias")
    for prompt in prompts:
        if not prompt.tokens:
            raise RequestError("The prompt is empty.", param="prompt")
        if prompt.tokens[-1] < 0:
            raise RequestError("The chat template puts no text after the last image: add some.", "invalid_image")
        if len(prompt.tokens) >= context_length:
            raise prompt_too_long(len(prompt.tokens), context_length - 1)
    if _max_logprob_count(prompts, options, spec, context_length) > _MAX_LOGPROBS:
        raise RequestError(f"The reply could hold more than {_MAX_LOGPROBS} log-probabilities: lower max_tokens.")


def check_choice_count(prompts: Sequence[Prompt], options: Options) -> None:
    if len(prompts) * options.n > _MAX_CHOICES:
        raise RequestError(f"A request may ask for {_MAX_CHOICES} choices at most, over all its prompts.", param="n")


def max_output_tokens(prompt: Prompt, options: Options, spec: Spec, context_length: int) -> int:
    """Return how many tokens a choice may generate: what was asked for, within the context and the spec's limit."""
    room = context_length - len(prompt.tokens)
    requested = first_not_none(options.max_tokens, spec.defaults.max_tokens, room)
    return min(requested, room, spec.limits.max_tokens or room)


def prompt_too_long(count: int, limit: int, is_lower_bound: bool = False) -> RequestError:
    """Return the error for a prompt of `count` tokens."""
    # The first sentence is Anthropic's wording, which agents parse in order to shorten their history.
    message = f"prompt is too long: {count} tokens > {limit} maximum. The context must hold the answer too."
    if is_lower_bound:
        message += " The prompt was not counted to its end."
    return RequestError(message, "context_length_exceeded")


def too_many_prompt_tokens() -> RequestError:
    return RequestError(f"A request's choices may have {MAX_PROMPT_TOKENS} prompt tokens between them.", param="n")


def _check_token_ids(tokens: Collection[int], vocabulary_size: int, param: str) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= vocabulary_size):
        raise RequestError(f"A token id lies outside this model's vocabulary of {vocabulary_size}.", param=param)


def _max_logprob_count(prompts: Sequence[Prompt], options: Options, spec: Spec, context_length: int) -> int:
    """Count the logprobs in the longest possible reply."""
    if options.top_logprobs is None:
        return 0
    positions = 0
    for prompt in prompts:
        positions += max_output_tokens(prompt, options, spec, context_length)
        if options.score_prompt:
            positions += len(prompt.tokens)
    return positions * options.n * (options.top_logprobs + 1)
