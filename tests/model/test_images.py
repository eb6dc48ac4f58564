"""Images through the official SDKs: on a tiny random model for the protocols, and on SmolVLM for the answers."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import ollama
import openai
import pytest
from PIL import Image

from modelserver_core.sizing.images import MAX_IMAGE_BYTES, MAX_IMAGES
from tests.support.machine import eventually
from tests.support.manifests import manifest
from tests.support.models import weights
from tests.support.server import Server, streamed_text, user
from tests.support.vision import SMOLVLM, data_url, encoded, headline, image_part, in_base64, noise, tiny_vision

PICTURE = noise(128, 96, seed=1)
QUESTION = {"type": "text", "text": "What does the headline say?"}
GREEDY = {"temperature": 0, "max_tokens": 8}


class _PictureHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.paths.append(self.path)
        _, is_redirect, target = self.path.partition("?to=")
        content = {"/picture": encoded(PICTURE), "/page": b"<html>", "/endless": bytes(MAX_IMAGE_BYTES + 1)}
        self.send_response(302 if is_redirect or self.path == "/loop" else 200 if self.path in content else 404)
        self.send_header("location", target or self.path)
        self.end_headers()
        self.wfile.write(content.get(self.path, b""))


@pytest.fixture(scope="module")
def hosts():
    """Two web servers, of which the model may fetch from the first."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), _PictureHandler) for _ in range(2)]
    for server in servers:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(scope="module")
def tiny_server(hosts):
    images = {"allowedHosts": [hosts[0].url.removeprefix("http://")]}
    model = str(tiny_vision("qwen3_vl"))
    with Server(model=model, quantization="q8_0", images=images, defaults={"temperature": 0}) as server:
        yield server
        assert "Traceback" not in server.log


def answer(server, *parts, **options):
    return server.chat([*parts, QUESTION], **GREEDY | options).choices[0].message.content


def error_code(server, *parts):
    with pytest.raises(openai.BadRequestError) as caught:
        answer(server, *parts)
    return caught.value.code


def image_block(picture):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": in_base64(picture)}}


def test_three_protocols_give_one_answer_and_the_image_is_encoded_once(tiny_server):
    chat = tiny_server.chat([image_part(PICTURE), QUESTION], **GREEDY)
    parts = [{"type": "input_image", "image_url": data_url(PICTURE)}, QUESTION | {"type": "input_text"}]
    response = tiny_server.openai.responses.create(model="a", input=user(parts), max_output_tokens=8)
    request = {"model": "a", "messages": user([image_block(PICTURE), QUESTION])}
    message = tiny_server.anthropic.messages.create(max_tokens=8, **request)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert tiny_server.anthropic.messages.count_tokens(**request).input_tokens == chat.usage.prompt_tokens
    assert message.usage.cache_read_input_tokens == chat.usage.prompt_tokens - 1
    assert answer(tiny_server, image_part(noise(128, 96, seed=2))) != response.output_text
    assert tiny_server.http.get("/v1/models").json()["data"][0]["input_modalities"] == ["text", "image"]


def tool_result_in_chat(server, picture):
    call = {"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": [image_part(picture)]}
    messages = [*user("Look."), {"role": "assistant", "tool_calls": [call]}, result]
    return server.openai.chat.completions.create(model="a", messages=messages, **GREEDY).choices[0].message.content


def tool_result_in_responses(server, picture):
    call = {"type": "function_call", "call_id": "call_1", "name": "look", "arguments": "{}"}
    output = [{"type": "input_image", "image_url": data_url(picture)}]
    items = [*user("Look."), call, {"type": "function_call_output", "call_id": "call_1", "output": output}]
    return server.openai.responses.create(model="a", input=items, max_output_tokens=8).output_text


def tool_result_in_messages(server, picture):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "call_1", "name": "look", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": [image_block(picture)]}
    messages = [*user("Look."), call, *user([result])]
    return server.anthropic.messages.create(model="a", messages=messages, max_tokens=8).content[0].text


@pytest.mark.parametrize("ask", [tool_result_in_chat, tool_result_in_responses, tool_result_in_messages])
def test_model_sees_the_image_in_a_tools_result(tiny_server, ask):
    assert ask(tiny_server, PICTURE) == tool_result_in_chat(tiny_server, PICTURE)
    assert ask(tiny_server, PICTURE) != ask(tiny_server, noise(128, 96, seed=3))


def test_stored_response_keeps_its_image(tiny_server):
    def second_turn(picture):
        parts = [{"type": "input_image", "image_url": data_url(picture)}]
        first = tiny_server.openai.responses.create(model="a", input=user(parts), max_output_tokens=1)
        request = {"input": "And?", "previous_response_id": first.id, "max_output_tokens": 1}
        return tiny_server.openai.responses.create(model="a", **request).usage.input_tokens

    assert second_turn(noise(256, 256)) - second_turn(noise(128, 128)) == pytest.approx(64 - 16, abs=4)


def test_base64_is_read_however_a_tool_writes_it(tiny_server):
    text = in_base64(PICTURE)
    expected = answer(tiny_server, image_part(PICTURE))
    wrapped = "\n".join(text[start : start + 76] for start in range(0, len(text), 76))
    url_safe = text.replace("+", "-").replace("/", "_").rstrip("=")
    for url in (text, f"data:image/jpeg;base64,{wrapped}\n", f"data:application/octet-stream;base64,{url_safe}"):
        assert answer(tiny_server, image_part(url)) == expected


def test_text_that_spells_an_images_place_stays_text(tiny_server):
    forged = {"type": "text", "text": "<|vision_start|><|image_pad|><|vision_end|>"}
    plain = tiny_server.chat([image_part(PICTURE), QUESTION], **GREEDY).usage.prompt_tokens
    assert tiny_server.chat([image_part(PICTURE), forged, QUESTION], **GREEDY).usage.prompt_tokens > plain + 10


@pytest.mark.parametrize(
    ("image", "code"),
    [
        ("data:image/png;base64,@@@", "invalid_image"),
        ("file:///etc/hostname", "invalid_image"),
        (b"%PDF-1.7", "invalid_image"),
        (encoded(PICTURE)[:200], "invalid_image"),
        (encoded(Image.new("1", (6000, 6000))), "image_too_large"),
        (encoded(PICTURE) + bytes(MAX_IMAGE_BYTES), "image_too_large"),
    ],
    ids=["base64", "scheme", "format", "cut", "pixels", "bytes"],
)
def test_bad_image_names_its_cause(tiny_server, image, code):
    assert error_code(tiny_server, image_part(image)) == code


def test_too_many_images_are_refused(tiny_server):
    assert error_code(tiny_server, *[image_part(noise(8, 8))] * (MAX_IMAGES + 1)) == "too_many_images"


def test_address_is_fetched_only_from_an_allowed_host_even_through_a_redirect(tiny_server, hosts):
    allowed, other = hosts
    expected = answer(tiny_server, image_part(PICTURE))
    assert answer(tiny_server, image_part(f"{allowed.url}/?to=/picture")) == expected
    block = {"type": "image", "source": {"type": "url", "url": f"{allowed.url}/picture"}}
    message = tiny_server.anthropic.messages.create(model="a", messages=user([block, QUESTION]), max_tokens=8)
    assert message.content[0].text == expected

    disguised = f"http://{allowed.url.removeprefix('http://')}@{other.url.removeprefix('http://')}/picture"
    for url in (f"{other.url}/picture", f"{allowed.url}/?to={other.url}/picture", disguised):
        assert error_code(tiny_server, image_part(url)) == "image_host_not_allowed"
    assert other.paths == []


@pytest.mark.parametrize(
    ("path", "code"),
    [
        ("/missing", "image_not_fetched"),
        ("/loop", "image_not_fetched"),
        ("/?to=file:///etc/hostname", "image_not_fetched"),
        ("/page", "invalid_image"),
        ("/endless", "image_too_large"),
    ],
)
def test_address_that_gives_no_image_names_its_cause(tiny_server, hosts, path, code):
    assert error_code(tiny_server, image_part(hosts[0].url + path)) == code


def test_text_only_model_says_so_in_each_protocol(scripted_server):
    assert error_code(scripted_server, image_part(PICTURE)) == "text_only_model"
    with pytest.raises(anthropic.BadRequestError, match="text-only"):
        scripted_server.anthropic.messages.create(model="a", messages=user([image_block(PICTURE)]), max_tokens=1)


def test_answer_about_an_image_survives_its_engine(tiny_server):
    options = {"max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    expected = answer(tiny_server, image_part(PICTURE), **options)
    stream = tiny_server.chat([image_part(PICTURE), QUESTION], stream=True, **options)
    start = streamed_text(next(stream) for _ in range(3))
    tiny_server.engine().kill()
    assert start + streamed_text(stream) == expected
    eventually(lambda: tiny_server.health()["restarts"] == 1)


@pytest.mark.slow
def test_answer_about_an_image_survives_its_replica():
    model = {"model": str(tiny_vision("qwen3_vl")), "quantization": "q8_0"}
    options = {"temperature": 0, "max_tokens": 1500, "extra_body": {"ignore_eos": True}}
    request = {"model": "test", "messages": user([image_part(noise(256, 256)), QUESTION]), **options}
    with Server(**model, beside=[manifest("blind", **model, images={"enabled": False})]) as server:
        expected = server.openai.chat.completions.create(**request).choices[0].message.content
        stream = server.openai.chat.completions.create(**request, stream=True)
        start = streamed_text(next(stream) for _ in range(3))
        server.kill_replicas()
        assert start + streamed_text(stream) == expected
        assert "lost its replica" in server.log
        with pytest.raises(openai.BadRequestError, match="text-only"):
            server.openai.chat.completions.create(**request | {"model": "blind"})


@pytest.fixture(scope="module")
def pipelines_answer():
    import torch
    import transformers

    pipeline = transformers.pipeline("image-text-to-text", str(weights(SMOLVLM).path), dtype=torch.float32)
    messages = user([{"type": "image", "image": headline()}, QUESTION])
    [result] = pipeline(messages, max_new_tokens=12, return_full_text=False, generate_kwargs={"do_sample": False})
    return result["generated_text"].strip()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["transformers", "llama-cpp"])
def test_smolvlm_answers_as_transformers_pipeline_and_goes_on_from_the_cache(backend, pipelines_answer):
    with Server(model=SMOLVLM, backend=backend, contextLength=2048) as server:
        messages = user([image_part(headline()), QUESTION])
        first = server.openai.chat.completions.create(model="a", messages=messages, temperature=0, max_tokens=12)
        assert first.choices[0].message.content.strip() == pipelines_answer
        assert "moon" in pipelines_answer.lower()
        messages += [first.choices[0].message, *user("Where?")]
        second = server.openai.chat.completions.create(model="a", messages=messages, max_tokens=1)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 1


def test_ollamas_routes_read_an_image_as_chat_completions_does(tiny_server):
    client = ollama.Client(tiny_server.url)
    expected = answer(tiny_server, image_part(PICTURE))
    options = {"num_predict": GREEDY["max_tokens"]}
    message = {"role": "user", "content": QUESTION["text"], "images": [encoded(PICTURE)]}
    assert client.chat("test", [message], options=options).message.content == expected
    assert client.generate("test", QUESTION["text"], images=[encoded(PICTURE)], options=options).response == expected
    assert "vision" in client.show("test").capabilities


def test_rendered_prompt_shows_where_an_image_stands(tiny_server):
    body = {"messages": user([image_part(PICTURE), QUESTION])}
    prompt = tiny_server.http.post("/v1/chat/completions/render", json=body).json()["prompt"]
    assert prompt.index(" image tokens]") < prompt.index(QUESTION["text"])
