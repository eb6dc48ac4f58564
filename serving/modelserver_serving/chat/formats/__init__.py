"""How model families write tool calls and reasoning. A new format is a new file and an entry in `FORMATS`."""

from modelserver_serving.chat.formats import (
    apertus,
    cohere,
    deepseek,
    deepseek_dsml,
    gemma,
    glm,
    gpt_oss,
    granite,
    hermes,
    k2_horizon,
    kimi,
    lfm2,
    llama3,
    minimax,
    mistral,
    nemotron,
    qwen_xml,
    seed_oss,
    smollm3,
)

FORMATS = (
    gpt_oss.FORMAT,
    gemma.FORMAT,
    mistral.FORMAT,
    mistral.LIST_FORMAT,
    qwen_xml.FORMAT,
    hermes.FORMAT,
    minimax.M1_FORMAT,
    minimax.M2_FORMAT,
    llama3.FORMAT,
    glm.FORMAT,
    k2_horizon.FORMAT,
    deepseek_dsml.V3_2_FORMAT,
    deepseek_dsml.V4_FORMAT,
    kimi.K2_FORMAT,
    kimi.K3_FORMAT,
    seed_oss.FORMAT,
    nemotron.FORMAT,
    # These have `write_calls`, so their hint alone selects them. They come last, after all that a probe can confirm.
    deepseek.V3_FORMAT,
    deepseek.V3_1_FORMAT,
    lfm2.FORMAT,
    granite.FORMAT,
    smollm3.FORMAT,
)
"""All formats, in the order in which they are tried against a template."""

REASONING_FORMATS = (gpt_oss.FORMAT, cohere.FORMAT, apertus.FORMAT, minimax.M3_FORMAT)
"""The formats that their hint selects for a template in which none of `FORMATS` is found."""

GENERIC = hermes.FORMAT
"""The format that a model is asked to use if its template has none."""
