"""Packs a request's choices into one message, so that what they have in common crosses the socket only once."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec.structs import replace

from modelserver_serving.engine import messages as m


def pack_tokens(tokens: Iterable[int]) -> bytes:
    """Return tokens at four bytes each. In a list, each takes forty."""
    return array("i", tokens).tobytes()


def unpack_tokens(data: bytes) -> Sequence[int]:
    return array("i", data)


def pack_commands(commands: Sequence[m.Generate | m.UnaryCommand]) -> list[m.Command]:
    """Replace each run of one request's `Generate` commands by one `GenerateChoices`."""
    packed: list[m.Command] = []
    for _, run in groupby(commands, _request_id):
        members = list(run)
        choices = [command for command in members if isinstance(command, m.Generate)]
        if choices:
            packed.append(_pack_choices(choices))
        packed += [command for command in members if not isinstance(command, m.Generate)]
    return packed


def unpack_choices(message: m.GenerateChoices) -> list[m.Generate]:
    """Return a command for each choice. They share their prompts, their grammar and their logit biases."""
    prompts = [unpack_tokens(prompt) for prompt in message.prompts]
    return [
        replace(
            message.common,
            id=choice.id,
            prompt=prompts[choice.prompt_index],
            max_tokens=choice.max_tokens,
            sampling=replace(message.common.sampling, seed=choice.seed),
            output=choice.output,
            grammar=message.grammars[choice.prompt_index],
            score_prompt=choice.score_prompt,
        )
        for choice in message.choices
    ]


def _request_id(command: m.Generate | m.UnaryCommand) -> int:
    return command.request_id if isinstance(command, m.Generate) else command.id


def _pack_choices(commands: Sequence[m.Generate]) -> m.GenerateChoices:
    prompts: list[bytes] = []
    grammars: list[m.Grammar | None] = []
    choices = []
    previous = None
    for command in commands:
        if previous is None or command.prompt is not previous.prompt or command.grammar != previous.grammar:
            prompts.append(pack_tokens(command.prompt))
            grammars.append(command.grammar)
        previous = command
        seed = command.sampling.seed
        choices.append(
            m.PackedChoice(command.id, len(prompts) - 1, command.max_tokens, seed, command.output, command.score_prompt)
        )
    return m.GenerateChoices(replace(commands[0], prompt=[], output=[], grammar=None), prompts, grammars, choices)
