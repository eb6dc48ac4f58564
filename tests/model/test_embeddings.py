"""Embedding and reranking against sentence-transformers. That is imported late, to keep test collection quick."""

import numpy as np
import ollama
import openai
import pytest

from tests.support.models import weights
from tests.support.node import node
from tests.support.server import Server

EMBEDDER = "hf://sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "hf://cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A cat sat.",
    "Berlin has 3.5 million inhabitants, naïvely counted.",
    "word " * 200,
    *(f"Item {n}" for n in range(70)),
]
LONG = "Far too many words. " * 200
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reference():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(weights(EMBEDDER).path), device="cpu")


@pytest.fixture(scope="module", params=["transformers", "llama-cpp"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def embedder(backend):
    with Server(model=EMBEDDER, backend=backend) as server:
        yield server


def embed(server, texts, **options):
    reply = server.openai.embeddings.create(model="x", input=texts, **options)
    return np.array([item.embedding for item in reply.data])


def test_vectors_match_sentence_transformers_in_both_encodings(embedder, reference):
    vectors = embed(embedder, TEXTS, encoding_format="float")
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
    assert (vectors * reference.encode(TEXTS)).sum(axis=1).min() > 0.999
    # The SDKs ask for base64 by default, and decode it themselves.
    lenient = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none")
    reply = lenient.embeddings.create(model="x", input=TEXTS[0])
    assert reply.usage.prompt_tokens == 6
    assert reply.data[0].embedding == pytest.approx(vectors[0], abs=1e-3)
    assert node("embed.js", embedder.url) == pytest.approx(reply.data[0].embedding)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": ["a", LONG]}, "Input 1 is too long: 1002 tokens > 256 maximum"),
        ({"input": "a " * 2**22}, "Input 0 is too long: 8388608 characters"),
        ({"input": [[101, 102]]}, "check_embedding_ctx_length=False"),
        ({"input": ["a", ""]}, "Input 1 is empty"),
        ({"input": "a b", "extra_body": {"truncate_prompt_tokens": 1}}, "Input 0 cannot be cut to 1 tokens"),
        ({"input": "a", "dimensions": 385}, "384 dimensions"),
    ],
)
def test_input_that_would_give_a_wrong_vector_is_refused(embedder, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        embedder.openai.embeddings.create(model="x", **options)


@pytest.mark.parametrize("fields", [{"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}])
def test_request_can_have_long_inputs_cut(embedder, reference, fields):
    vectors = embed(embedder, ["a", LONG], encoding_format="float", extra_body=fields)
    assert (vectors * reference.encode(["a", LONG])).sum(axis=1).min() > 0.999


def test_inputs_are_cut_to_a_number_of_tokens_that_includes_the_models_own(embedder):
    cut = embed(embedder, ["A cat sat. It purred."], encoding_format="float", extra_body={"truncate_prompt_tokens": 6})
    assert cut == pytest.approx(embed(embedder, ["A cat sat."], encoding_format="float"), abs=1e-4)


def test_ollamas_client_embeds_and_cuts_long_inputs_unless_told_not_to(embedder, reference):
    client = ollama.Client(embedder.url)
    reply = client.embed("test", [TEXTS[0], LONG])
    assert (np.array(reply.embeddings) * reference.encode([TEXTS[0], LONG])).sum(axis=1).min() > 0.999
    assert reply.prompt_eval_count == 6 + 256
    assert client.embeddings("test", TEXTS[0]).embedding == pytest.approx(reply.embeddings[0], abs=1e-3)
    assert len(client.embed("test", "a", dimensions=8).embeddings[0]) == 8
    assert client.embed("test").embeddings == []
    assert client.show("test").capabilities == ["embedding"]
    with pytest.raises(ollama.ResponseError, match="Input 1 is too long"):
        client.embed("test", ["a", LONG], truncate=False)


def test_chat_with_an_embedding_model_names_the_right_route(embedder):
    with pytest.raises(openai.BadRequestError, match="task is embed, so it cannot generate: call /v1/embeddings"):
        embedder.chat()


def test_spec_can_allow_truncation_and_ids_and_change_the_pooling(backend, reference):
    settings = {"truncate": True, "acceptTokenIds": True, "pooling": "cls", "normalize": False}
    expected = reference.encode(LONG, output_value="token_embeddings")[0].numpy()
    with Server(model=EMBEDDER, backend=backend, embedding=settings) as server:
        for given in (LONG, reference.tokenizer.encode(LONG, truncation=True, max_length=256)):
            [vector] = embed(server, given, encoding_format="float")
            assert np.linalg.norm(vector - expected) < 0.02 * np.linalg.norm(expected)
        with pytest.raises(openai.BadRequestError, match="outside this model's vocabulary"):
            embed(server, [999_999])


def test_reranker_scores_as_sentence_transformers_does():
    from sentence_transformers import CrossEncoder

    query = "How many people live in Berlin?"
    documents = [*TEXTS[:5], "Berlin is known for its museums."]
    logits = CrossEncoder(str(weights(RERANKER).path), device="cpu").predict([(query, text) for text in documents])
    expected = 1 / (1 + np.exp(-logits))
    with Server(model=RERANKER) as server:
        results = server.http.post("/v1/rerank", json={"query": query, "documents": documents}).json()["results"]
        body = {
            "query": query,
            "documents": [{"text": text} for text in documents],
            "top_n": 1,
            "return_documents": False,
        }
        [best] = server.http.post("/v1/rerank", json=body).json()["results"]
        assert server.http.post("/v1/rerank", json={"query": query, "documents": [LONG]}).status_code == 400
        cut = server.http.post("/v1/rerank", json={"query": query, "documents": [LONG * 9], "truncate": True})
        assert cut.json()["usage"]["total_tokens"] == 512
        for path in ("/v2/rerank", "/rerank", "/v1/reranking"):
            assert server.http.post(path, json=body).json()["results"] == [best]
        assert server.http.post("/v1/rerank", json={"query": query, "documents": []}).json()["results"] == []
    assert [result["index"] for result in results] == np.argsort(-expected).tolist()
    assert [result["relevance_score"] for result in results] == pytest.approx(np.sort(expected)[::-1], rel=1e-3)
    assert results[0]["document"]["text"] == TEXTS[1]
    assert best["index"] == 1
    assert "document" not in best


def test_reranker_that_llama_cpp_would_score_wrongly_is_refused():
    with Server(model=RERANKER, backend="llama-cpp", ready=False) as server:
        assert server.process.wait() == 1
        assert "llama.cpp cannot give a BERT reranker's true scores" in server.log
        assert "remove spec.quantization and spec.backend to serve it with transformers" in server.log


def test_dimensions_shortens_vectors_as_sentence_transformers_does(embedder, reference):
    expected = reference.encode(["A short text."], truncate_dim=64, normalize_embeddings=True)
    assert np.abs(embed(embedder, ["A short text."], dimensions=64, encoding_format="float") - expected).max() < 0.01
