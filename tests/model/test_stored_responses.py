"""Responses with state, through the official SDK: on one replica, on several, and with a shared database."""

import contextlib

import openai
import psutil
import pytest

from tests.support.manifests import manifest
from tests.support.scripted_engine import SLOW, script, script_call
from tests.support.scripted_server import scripted
from tests.support.server import STRICT, user
from tests.support.valkey import PASSWORD, valkey

TOOL = {"type": "function", "name": "look", "parameters": {"type": "object"}}


def ask(client, text="Hello", model="test", **options):
    return client.responses.create(model=model, input=text, **options)


def test_previous_response_stands_for_its_whole_conversation_but_not_its_instructions(scripted_server):
    client = scripted_server.openai
    history = user(script_call("look", {"at": 1}))
    with client.responses.stream(model="a", input=history, tools=[TOOL], instructions="Be brief.") as stream:
        first = stream.get_final_response()
    result = [{"type": "function_call_output", "call_id": first.output[0].call_id, "output": script("Seen.")}]
    second = ask(client, result, tools=[TOOL], previous_response_id=first.id)
    third = ask(client, script("Bye."), tools=[TOOL], previous_response_id=second.id)
    assert (second.output_text, third.output_text) == ("Seen.", "Bye.")
    assert (third.previous_response_id, third.store) == (second.id, True)

    whole = [*history, *first.output, *result, *second.output, *user(script("Bye."))]
    references = [*history, {"type": "item_reference", "id": first.output[0].id}, *result, {"id": second.output[0].id}]
    for items in (whole, references + user(script("Bye."))):
        assert ask(client, items, tools=[TOOL]).usage.input_tokens == third.usage.input_tokens


def test_response_can_be_read_until_it_is_deleted_and_its_successor_lives_on(scripted_server):
    client = scripted_server.openai
    first = ask(client, script("One."), metadata={"a": "b"})
    second = ask(client, script("Two."), previous_response_id=first.id)
    assert client.responses.retrieve(first.id) == first
    client.responses.delete(first.id)
    for use in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError):
            use(first.id)
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        ask(client, [{"type": "item_reference", "id": first.output[0].id}])
    assert ask(client, script("Three."), previous_response_id=second.id).output_text == "Three."


def test_response_that_is_not_stored_cannot_be_continued(scripted_server):
    unstored = ask(scripted_server.openai, script("One."), store=False)
    with pytest.raises(openai.BadRequestError, match=r"spec\.responses\.redis") as caught:
        ask(scripted_server.openai, previous_response_id=unstored.id)
    assert caught.value.code == "previous_response_not_found"


def test_keys_do_not_see_each_others_responses_even_in_one_cache_group(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(f'{{"key": "sk-{name}", "cacheGroup": "team"}}')
    with scripted("--api-keys", tmp_path, responses={"maxSize": "2Ki"}) as server:
        owner, other = (openai.OpenAI(base_url=f"{server.url}/v1", api_key=f"sk-{name}", **STRICT) for name in "ab")
        response = ask(owner, script("Secret."))
        with pytest.raises(openai.NotFoundError):
            other.responses.retrieve(response.id)
        with pytest.raises(openai.BadRequestError):
            ask(other, previous_response_id=response.id)

        too_large = ask(owner, script("Hi."), metadata={"noise": str(7**4000)})
        assert (too_large.output_text, too_large.store) == ("Hi.", False)
        assert owner.responses.retrieve(response.id).output_text == "Secret."


def test_gateway_finds_the_model_and_the_replica_that_has_a_response():
    with scripted(replicas=3, beside=[manifest("other", chatTemplate="chatml")]) as server:
        client = server.openai
        previous_id = None
        for turn in range(12):
            response = ask(client, script(f"{turn}."), previous_response_id=previous_id)
            assert client.responses.retrieve(response.id).output_text == f"{turn}."
            previous_id = response.id
        with pytest.raises(openai.BadRequestError):
            ask(client, model="other", previous_response_id=previous_id)
        client.responses.delete(previous_id)
        with pytest.raises(openai.NotFoundError, match=r"spec\.responses\.redis"):
            client.responses.retrieve(previous_id)


@pytest.mark.slow
def test_shared_store_outlives_every_replica_and_its_outage_loses_no_answer(tmp_path):
    (tmp_path / "database").write_text(PASSWORD)
    fuse = tmp_path / "fuse"
    with contextlib.ExitStack() as database:
        url, _ = database.enter_context(valkey())
        responses = {"redis": {"url": url, "secretRef": {"name": "database"}}}
        with scripted("--secrets", tmp_path, replicas=2, responses=responses, env={"FUSE": str(fuse)}) as server:
            client = server.openai
            first = ask(client, script("One."))
            fuse.touch()
            text = "Long enough to reach the token at which its replica dies."
            with client.responses.stream(
                model="test", input=SLOW + script(text), previous_response_id=first.id
            ) as stream:
                second = stream.get_final_response()
            assert (second.output_text, server.log.count("lost its replica")) == (text, 1)
            for replica in psutil.Process(server.process.pid).children():
                replica.kill()
            assert client.responses.retrieve(second.id).output_text == text

            database.close()
            unstored = ask(client, script("Three."))
            assert (unstored.output_text, unstored.store) == ("Three.", False)
            with pytest.raises(openai.InternalServerError, match=r"spec\.responses\.redis cannot be used"):
                ask(client, previous_response_id=second.id)
            assert PASSWORD not in server.log
