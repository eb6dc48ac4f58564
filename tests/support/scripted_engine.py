"""An engine whose model says what the prompt tells it to, one byte to a token. All else in it is real.

`script(text)` in a prompt makes `text` the answer. A prompt that counts to ten is continued as the real model
continues it, at a steady pace. Any other answer is digits for ever.

Faults are injected by the words below, and by environment variables that each name a file:

- GATE: loading waits until the file exists, and fails with its text if it has any.
- FUSE: while the file exists, the next answer to reach its 40th token kills the whole replica.
- STALL: while the file exists, the next load deletes it and sleeps for ever.
- MARK: DEADLOCK creates the file, and has no effect once it exists.

The cluster tests mount this file alone into pods, so it imports nothing from `tests`.
"""

import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np

from modelserver_core.sizing.kv_cache import EngineSize
from modelserver_serving.engine.watchdog import STALL_SECONDS
from modelserver_serving.runners.interface import Generator
from modelserver_serving.runners.vocabulary import Vocabulary

CONTROL_TOKENS = {"<s>": 256, "<|im_start|>": 257, "<|im_end|>": 258}
BOS = CONTROL_TOKENS["<s>"]
END = CONTROL_TOKENS["<|im_end|>"]
_CONTROL_TOKEN = re.compile("(" + "|".join(re.escape(text) for text in CONTROL_TOKENS) + ")")

SLOW = "go-slowly"
"""Each token takes 10 ms."""
CRASH = "crash-the-engine"
"""The engine aborts, as native code does on a failed assertion."""
NAN = "give-nan"
"""The logits hold a NaN."""
NAN_FOR_GOOD = "spoil-the-weights"
"""From now on, all of this engine's logits hold a NaN."""
DEADLOCK = "deadlock-once"
"""The engine sleeps for ever after five tokens."""
LONG_STEP = "compute-for-long"
"""The first step computes for longer than the watchdog lets an idle one last."""

COUNT_TO_TEN = "1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"
COUNT_ON = "".join(f" {number}," for number in range(11, 3000))
_COUNTING_STEP_SECONDS = 0.02
_UNLIKELY_LOGIT = -50


def script(text):
    """Return the words that, anywhere in a prompt, make `text` the answer."""
    return f"say:{text.encode().hex()}."


def script_call(name, arguments):
    """Return the words that make the answer a tool call, in Hermes's format."""
    return script(f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>")


class ByteTokenizer:
    """A token for each byte, and the control tokens."""

    size = 256 + len(CONTROL_TOKENS)

    def encode(self, text, add_special):
        tokens = [BOS] if add_special else []
        for part in _CONTROL_TOKEN.split(text):
            if part in CONTROL_TOKENS:
                tokens.append(CONTROL_TOKENS[part])
            else:
                tokens += part.encode()
        return tokens

    def decode(self, tokens):
        pieces = self.table().pieces
        return b"".join(pieces[token] for token in tokens).decode(errors="replace")

    def table(self):
        pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in CONTROL_TOKENS]
        return Vocabulary(pieces, list(CONTROL_TOKENS.values()), [], [END], BOS, True, {}, {"bos_token": "<s>"})


def _as_text(tokens):
    """Return one character for each token."""
    return bytes(token % 256 for token in tokens).decode("latin-1")


def _scripted_answer(prompt):
    """Return the tokens that the prompt's last script asks for, if it has a script."""
    scripts = re.findall(r"say:([0-9a-f]*)\.", prompt)
    if not scripts:
        return []
    return [*bytes.fromhex(scripts[-1]), END]


def _count_answered(tokens):
    """Return how many of the last tokens are the start of the scripted answer, which a resumed request brings."""
    answer = _scripted_answer(_as_text(tokens))
    for count in range(len(answer), 0, -1):
        if tokens[-count:] == answer[:count]:
            return count
    return 0


def _inject_faults(prompt, position):
    """Do what the prompt and the environment ask for before the answer's token at `position`."""
    if CRASH in prompt:
        os.write(2, b"kernel.c:7: ASSERT(rows > 0) failed\n/lib/libc.so.6(abort_on_error+0x7)[0x7f00]\n")
        os.abort()
    if DEADLOCK in prompt and position == 5:
        mark = Path(os.environ["MARK"])
        if not mark.exists():
            mark.touch()
            time.sleep(3600)
    if position == 40 and "FUSE" in os.environ:
        fuse = Path(os.environ["FUSE"])
        if fuse.is_file():
            fuse.unlink()
            os.kill(os.getppid(), signal.SIGKILL)
    if LONG_STEP in prompt and position == 0:
        deadline = time.monotonic() + STALL_SECONDS + 4
        while time.monotonic() < deadline:
            pass
    if SLOW in prompt:
        time.sleep(0.01)


class ScriptedRunner:
    """A runner whose KV cache is each sequence's list of tokens."""

    reads_other_cells = False

    def __init__(self, shape):
        self.shape = shape
        self.prompt_lengths = {}
        self.tokens = {}
        self._is_counting = False
        self._is_spoilt = False

    def run(self, chunks):
        self._is_counting = False
        logits = [self._logits(chunk) for chunk in chunks]
        if self._is_counting:
            time.sleep(_COUNTING_STEP_SECONDS)
        return logits

    def _logits(self, chunk):
        tokens = self.tokens.setdefault(chunk.sequence, [])
        tokens += chunk.tokens
        logits = np.full((chunk.outputs, ByteTokenizer.size), _UNLIKELY_LOGIT, np.float32)
        if not chunk.outputs:
            return logits

        _, counts_to_ten, counted_on = _as_text(tokens).partition(COUNT_TO_TEN)
        if counts_to_ten:
            self._is_counting = True
            logits[-1, ord(COUNT_ON[len(counted_on)])] = 0
            return logits

        prompt = self._prompt(chunk.sequence)
        position = len(tokens) - len(prompt)
        _inject_faults(prompt, position)
        answer = _scripted_answer(prompt)
        digit = ord("0") + len(tokens) % 10
        # A grammar may keep the answer going after its script has ended.
        next_token = answer[min(position, len(answer) - 1)] if answer else digit
        self._is_spoilt |= NAN_FOR_GOOD in prompt
        logits[-1, next_token] = np.nan if NAN in prompt or self._is_spoilt else 0
        return logits

    def _prompt(self, sequence):
        """Return a sequence's text up to its scripted answer. With no script, that is all of it."""
        tokens = self.tokens[sequence]
        length = self.prompt_lengths.get(sequence) or len(tokens) - _count_answered(tokens)
        prompt = _as_text(tokens[:length])
        # A prompt that is being scored comes in parts, so its length is settled only once the script has come.
        if _scripted_answer(prompt):
            self.prompt_lengths[sequence] = length
        return prompt

    def holds(self, sequence, length):
        return False

    def copy(self, source, target, length):
        self.tokens[target] = self.tokens[source][:length]

    def truncate(self, sequence, length):
        del self.tokens[sequence]
        self.prompt_lengths.pop(sequence, None)


def load(spec, path, source, allowance, kernels, projector):
    """Load the scripted model, in place of a backend's own `load`."""
    if "STALL" in os.environ and (stall := Path(os.environ["STALL"])).exists():
        stall.unlink()
        time.sleep(3600)
    if gate := os.environ.get("GATE"):
        while not Path(gate).exists():
            time.sleep(0.02)
        if cause := Path(gate).read_text():
            raise RuntimeError(cause)
    context = spec.context_length or 4096
    concurrency = spec.max_concurrency or 4
    shape = EngineSize(context, concurrency, context * concurrency, concurrency + 1, 4096, 64, can_truncate=False)
    return Generator(ScriptedRunner(shape), ByteTokenizer(), "cpu")


if __name__ == "__main__":
    from modelserver_serving.engine import process

    process._BACKENDS["llama-cpp"] = "tests.support.scripted_engine"
    process.main(*sys.argv[1:])
    os._exit(1)
