"""The playground, in a real browser. SCREENSHOTS names a folder in which to keep pictures of it."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.adapters import random_adapter
from tests.support.machine import eventually, unavailable
from tests.support.manifests import manifest
from tests.support.scripted_engine import SLOW, script
from tests.support.scripted_server import scripted
from tests.support.server import Server, user
from tests.support.vision import image_part, noise, tiny_vision

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> **&amp;**'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        unavailable("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens pages, which must raise no error, break no content security policy and load nothing from elsewhere."""
    pages = []
    requested_urls = []
    errors = []

    def on_console_message(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    def open_page(url, width=1100, height=620, **options):
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        pages.append(page)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", on_console_message)
        page.goto(url)
        return page

    yield open_page
    assert errors == []
    assert [url for url in requested_urls if not url.startswith("http://127.0.0.1:")] == []
    for page in pages:
        page.close()


def save_screenshot(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"))


@pytest.fixture(scope="module")
def real_model():
    with Server(name="smollm2", quantization="q8_0", defaults={"temperature": 0}, limits={"maxTokens": 48}) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "width", "height"), [("light", 1100, 560), ("dark", 375, 700)])
def test_all_three_views_work_by_keyboard_alone(real_model, visit, scheme, width, height):
    page = visit(real_model.url, width, height, color_scheme=scheme)
    expect(page.get_by_label("Model", exact=True)).to_have_value("smollm2")
    page.keyboard.type("What is the capital of France?\n")
    expect(page.locator(".assistant")).to_contain_text("Paris")
    expect(page.locator("#chat output")).to_contain_text("tokens/s")
    save_screenshot(page, f"chat-{scheme}")

    def submit_next_view():
        while page.evaluate("document.activeElement.role") != "tab":
            page.keyboard.press("Shift+Tab")
        page.keyboard.press("ArrowRight")
        while page.evaluate("document.activeElement.matches('form textarea')") is False:
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")

    submit_next_view()
    expect(page.locator(".token").nth(20)).to_be_visible()
    expect(page.locator("#tokens .go")).to_be_visible()
    for key in ("Shift+Tab", "ArrowRight", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#alternatives figcaption")).to_have_text(page.locator(".token").nth(3).get_attribute("title"))
    assert page.locator("#alternatives .bar").count() == 5
    colours = page.locator(".token").evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    assert len(set(colours)) > 5
    save_screenshot(page, f"tokens-{scheme}")

    submit_next_view()
    expect(page.locator("#slices figure")).to_have_count(4)
    expect(page.locator("#slices figure").first).to_contain_text("French")
    save_screenshot(page, f"context-{scheme}")
    assert page.evaluate("document.documentElement.scrollWidth") == width
    is_light = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(251, 251, 250)"
    assert is_light == (scheme == "light")


@pytest.mark.slow
def test_on_the_gateway_it_takes_a_key_picks_a_model_stops_and_shows_markup_as_text(visit, tmp_path):
    (tmp_path / "keys").write_text("sk-(1)")
    with scripted("--api-keys", tmp_path / "keys", beside=[manifest("other", chatTemplate="chatml")]) as server:
        assert server.http.get("/").json()["service"] == "modelserver-gateway"
        page = visit(f"{server.url}/ui")
        page.get_by_label("Model", exact=True).select_option("default/test")
        message = page.get_by_label("Message")
        message.fill(script(MARKUP))
        message.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("API key")
        page.get_by_label("API key").fill("sk-(1)")
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".assistant")).to_have_text(MARKUP)

        page.get_by_role("button", name="New chat").click()
        page.get_by_label("Max tokens").fill("4000")
        message.fill(SLOW)
        message.press("Enter")
        expect(page.locator("#chat output")).to_contain_text("tokens/s")
        page.get_by_role("button", name="Stop").click()
        eventually(lambda: "client_left" in server.log)

        page.get_by_role("tab", name="Tokens").click()
        page.get_by_label("Text to continue").fill(script(MARKUP))
        page.get_by_role("button", name="Continue").click()
        expect(page.locator("#text")).to_contain_text(MARKUP)
        assert page.title() == "ModelServer"
        assert page.locator("main img, main script").count() == 0
        assert 'requests_total{model="default/test",status="200"} 2' in server.http.get("/metrics").text


@pytest.mark.slow
def test_picture_goes_to_the_adapter_that_is_picked(visit, tmp_path):
    noise(128, 96).save(tmp_path / "picture.png")
    model = tiny_vision("qwen3_vl")
    adapters = [
        {"name": "tuned", "model": str(random_adapter(model, strength=0.3, target_modules=["q_proj", "v_proj"]))}
    ]
    settings = {"defaults": {"temperature": 0}, "limits": {"maxTokens": 8}}
    with Server(model=str(model), quantization="q8_0", adapters=adapters, **settings) as server:
        page = visit(server.url)
        page.get_by_label("Model", exact=True).select_option(label="tuned (adapter of test)")
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Picture", exact=True).click()
        chooser.value.set_files(tmp_path / "picture.png")
        expect(page.locator("#attached img")).to_have_count(1)
        page.get_by_label("Message").fill("What is this?")
        page.get_by_role("button", name="Send").click()

        def answer(name):
            content = [image_part(noise(128, 96)), {"type": "text", "text": "What is this?"}]
            return server.openai.chat.completions.create(model=name, messages=user(content)).choices[0].message.content

        assert answer("tuned") != answer("test")
        expect(page.locator(".assistant")).to_have_text(answer("tuned"))
        assert page.locator(".user img").evaluate("picture => picture.naturalWidth") == 128
        save_screenshot(page, "picture")
