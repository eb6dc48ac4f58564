"""Embedding and reranking on llama.cpp."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from modelserver_core.sizing.kv_cache import MAX_PASSAGES, PASSAGE_TOKENS
from modelserver_serving.runners.interface import Floats, Passage
from modelserver_serving.runners.llama.library import Context, Handle
from modelserver_serving.runners.llama.tokenizer import LlamaTokenizer


class LlamaEncoder:
    """The `Encoder` for llama.cpp."""

    def __init__(
        self,
        model: Handle,
        params: llama_cpp.llama_context_params,
        tokenizer: LlamaTokenizer,
        context_length: int,
    ) -> None:
        self.context_length = context_length
        self._tokenizer = tokenizer
        # Bidirectional attention needs a whole passage in one step.
        params.n_ctx = params.n_batch = params.n_ubatch = max(context_length, PASSAGE_TOKENS)
        params.n_seq_max = MAX_PASSAGES
        params.embeddings = True
        self._context = Context(model, params)
        self._output_size: int
        if params.pooling_type == llama_cpp.LLAMA_POOLING_TYPE_RANK:
            self._output_size = llama_cpp.llama_model_n_cls_out(model)
        else:
            self._output_size = llama_cpp.llama_model_n_embd_out(model)
        self._prefix, self._suffix = tokenizer.special_tokens_around_text()
        self._pair_separator = _pair_separator(tokenizer.vocab)

    def tokenize(self, text: str, second: str | None, cut_at: int | None) -> Passage:
        first_tokens = self._tokenizer.encode(text, False, parse_control=False)
        second_tokens = self._tokenizer.encode(second or "", False, parse_control=False)
        separator = [] if second is None else self._pair_separator
        if cut_at:
            room = max(0, cut_at - len(self._prefix) - len(separator) - len(self._suffix))
            # The longer text is cut first.
            first_tokens = first_tokens[: max(room - len(second_tokens), room // 2)]
            second_tokens = second_tokens[: room - len(first_tokens)]
        return Passage([*self._prefix, *first_tokens, *separator, *second_tokens, *self._suffix])

    def run(self, passages: Sequence[Passage]) -> Floats:
        if self._context.memory:
            llama_cpp.llama_memory_clear(self._context.memory, False)
        self._context.compute((index, 0, passage.tokens, len(passage.tokens)) for index, passage in enumerate(passages))
        outputs = []
        for index in range(len(passages)):
            pointer = llama_cpp.llama_get_embeddings_seq(self._context.handle, index)
            outputs.append(np.ctypeslib.as_array(pointer, (self._output_size,)))
        return np.stack(outputs)


def _pair_separator(vocab: Handle) -> list[int]:
    """Return the tokens between the texts of a pair. RoBERTa has an end token and a separator, and BERT only one."""
    tokens = []
    if llama_cpp.llama_vocab_get_add_eos(vocab):
        tokens.append(llama_cpp.llama_vocab_eos(vocab))
    if llama_cpp.llama_vocab_get_add_sep(vocab):
        tokens.append(llama_cpp.llama_vocab_sep(vocab))
    return tokens
