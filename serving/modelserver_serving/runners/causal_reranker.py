"""Reranking with a language model, which is asked whether a document is relevant and scored by its next token."""

import re
from collections.abc import Callable, Sequence

from modelserver_serving.runners.interface import Floats, Passage, Tokenizer
from modelserver_serving.runners.rerank_prompt import DOCUMENT, QUERY, RerankPrompt


class CausalReranker:
    """The `Encoder` for a causal reranker, on either backend.

    `encode_plain` tokenizes a text in which control tokens stay plain text. `answer_logits` returns, for each passage,
    the logits of the prompt's answer tokens.
    """

    def __init__(
        self,
        prompt: RerankPrompt,
        tokenizer: Tokenizer,
        encode_plain: Callable[[str], list[int]],
        answer_logits: Callable[[Sequence[Passage]], Floats],
        context_length: int,
    ) -> None:
        self.context_length = context_length
        self._parts = _split_at_control_tokens(prompt.text, tokenizer)
        self._encode_plain = encode_plain
        self._answer_logits = answer_logits

    def tokenize(self, text: str, second: str | None, cut_at: int | None) -> Passage:
        query, document = text, second or ""
        tokens = self._encode(query, document)
        # The texts are cut, the longer one first, since the model answers only after the prompt's end.
        while cut_at and len(tokens) > cut_at and (query or document):
            share_that_fits = cut_at / len(tokens)
            if len(query) > len(document):
                query = query[: int(len(query) * share_that_fits)]
            else:
                document = document[: int(len(document) * share_that_fits)]
            tokens = self._encode(query, document)
        return Passage(tokens)

    def run(self, passages: Sequence[Passage]) -> Floats:
        return self._answer_logits(passages)

    def _encode(self, query: str, document: str) -> list[int]:
        texts = str.maketrans({QUERY: query, DOCUMENT: document})
        tokens = []
        for part in self._parts:
            tokens += [part] if isinstance(part, int) else self._encode_plain(part.translate(texts))
        return tokens


def _split_at_control_tokens(prompt: str, tokenizer: Tokenizer) -> list[int | str]:
    """Return the prompt's control tokens and the texts between them.

    Each text is tokenized with the query or document in it, since a token may span the seam.
    """
    vocabulary = tokenizer.table()
    token_by_text = {vocabulary.pieces[token].decode(errors="replace"): token for token in vocabulary.control}
    in_prompt = sorted((text for text in token_by_text if text and text in prompt), key=len, reverse=True)
    if not in_prompt:
        return [prompt]
    parts = re.split(f"({'|'.join(map(re.escape, in_prompt))})", prompt)
    return [token_by_text.get(part, part) for part in parts if part]
