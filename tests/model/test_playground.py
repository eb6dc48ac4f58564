"""The playground in a browser, with real models."""

import pytest
from playwright.sync_api import expect

from tests.support.adapters import random_adapter
from tests.support.server import Server, user
from tests.support.vision import image_part, noise, tiny_vision

pytest_plugins = ["tests.support.browser"]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def real_model():
    with Server(name="smollm2", quantization="q8_0", defaults={"temperature": 0}, limits={"maxTokens": 48}) as server:
        yield server


@pytest.mark.parametrize("phone", [False, True], ids=["light-desktop", "dark-phone"])
def test_all_three_views_work_by_keyboard_alone(real_model, visit, phone):
    playground = visit(real_model.url, phone=phone, dark=phone)
    page = playground.page
    size = "phone" if phone else "desktop"
    expect(playground.model).to_have_value("smollm2")
    page.keyboard.type("What is the capital of France?\n")
    expect(playground.answers).to_contain_text("Paris")
    expect(playground.answers).to_contain_text("first after")
    playground.wait_until_idle()

    def submit_next_view():
        while page.evaluate("document.activeElement.role") != "tab":
            page.keyboard.press("Shift+Tab")
        page.keyboard.press("ArrowRight")
        while not page.evaluate("document.activeElement.matches('.composer textarea')"):
            page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        playground.wait_until_idle()

    submit_next_view()
    for _ in range(3):
        page.keyboard.press("ArrowRight")
    expect(page.locator("#alternatives figcaption")).to_have_text(page.locator(".token").nth(3).get_attribute("title"))
    assert page.locator("#alternatives .bar").count() == 5
    colours = page.locator(".token").evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)")
    assert len(set(colours)) > 5
    playground.save_screenshot(f"tokens-{size}")

    submit_next_view()
    expect(page.locator("#slices figure")).to_have_count(4)
    expect(page.locator("#slices .bar").first).to_contain_text("French")
    playground.save_screenshot(f"context-{size}")
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]
    is_light = page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(251, 251, 250)"
    assert is_light != phone


def test_picture_goes_to_a_model_and_its_adapter_side_by_side(visit, tmp_path):
    noise(128, 96).save(tmp_path / "picture.png")
    model = tiny_vision("qwen3_vl")
    adapters = [
        {"name": "tuned", "model": str(random_adapter(model, strength=0.3, target_modules=["q_proj", "v_proj"]))}
    ]
    settings = {"defaults": {"temperature": 0}, "limits": {"maxTokens": 8}}
    with Server(model=str(model), quantization="q8_0", adapters=adapters, **settings) as server:
        playground = visit(server.url)
        page = playground.page
        page.get_by_label("Compare with").select_option(label="tuned (adapter of test)")
        with page.expect_file_chooser() as chooser:
            playground.button("Picture").click()
        chooser.value.set_files(tmp_path / "picture.png")
        expect(page.locator("#attached img")).to_have_count(1)
        playground.ask("What is this?")

        def answer(name):
            content = [image_part(noise(128, 96)), {"type": "text", "text": "What is this?"}]
            return server.openai.chat.completions.create(model=name, messages=user(content)).choices[0].message.content

        assert answer("tuned") != answer("test")
        copied = [playground.copy(buttons) for buttons in playground.answers.locator(".buttons").all()]
        assert copied == [answer("test"), answer("tuned")]
        assert page.locator(".question img").evaluate("picture => picture.naturalWidth") == 128
