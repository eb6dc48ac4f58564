from msgspec.structs import replace

from modelserver_core.protocol.caller import Caller
from modelserver_serving.engine import messages as m
from modelserver_serving.engine.packing import pack_commands, unpack_choices


def test_choices_cross_the_socket_and_reach_the_engine_with_one_copy_of_what_they_share():
    prompts = [[number] * 1000 for number in range(2)]
    biases = dict.fromkeys(range(4096), 1.5)
    common = {"grammar": m.Grammar("g" * 10_000), "caller": Caller("a", 1, "scope"), "first_choice_id": 0}
    commands = [
        m.Generate(index, prompts[index // 128], 9, m.Sampling(seed=index, logit_bias=biases), [index], **common)
        for index in range(256)
    ]
    frame = m.encode_frame(pack_commands(commands))
    assert len(frame) < 100_000

    [message] = m.decode_commands(frame[m.HEADER.size :])
    choices = unpack_choices(message)
    assert [replace(choice, prompt=list(choice.prompt)) for choice in choices] == commands
    assert len({id(choice.prompt) for choice in choices}) == 2
    assert len({id(choice.sampling.logit_bias) for choice in choices}) == 1
