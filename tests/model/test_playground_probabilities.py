"""The playground's Tokens and Context views."""

import pytest
from playwright.sync_api import expect

from tests.support.scripted_engine import SLOW, script

pytest_plugins = ["tests.support.browser"]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("phone", [False, True], ids=["desktop", "phone"])
def test_every_token_has_a_width_and_is_reached_by_the_arrows_and_the_pointer(scripted_server, visit, phone):
    text = "a\n\n日本\t👩\u200d🚀 e\u0301"
    playground = visit(scripted_server.url, phone=phone)
    playground.submit_in("Tokens", script(text))
    tokens = playground.page.locator(".token").all()
    caption = playground.page.locator("#alternatives figcaption")
    assert len(tokens) >= len(text.encode())
    for token in tokens:
        expect(token).to_be_focused()
        expect(caption).to_have_text(token.get_attribute("title"))
        assert token.bounding_box()["width"] >= 5
        playground.page.keyboard.press("ArrowRight")
    for token in tokens:
        token.click()
        expect(token).to_have_class("token pinned")
    expect(caption).to_be_in_viewport(ratio=1)
    playground.save_screenshot(f"odd-tokens-{'phone' if phone else 'desktop'}")


def test_pinned_token_keeps_its_chart_while_the_pointer_crosses_others(scripted_server, visit):
    playground = visit(scripted_server.url)
    playground.submit_in("Tokens", script("abc"))
    tokens = playground.page.locator(".token")
    caption = playground.page.locator("#alternatives figcaption")
    tokens.nth(1).hover()
    expect(caption).to_have_text('"b": 100.0%')
    tokens.nth(1).click()
    tokens.nth(2).hover()
    caption.hover()
    expect(caption).to_have_text('"b": 100.0%')
    tokens.nth(1).click()
    tokens.nth(2).hover()
    expect(caption).to_have_text('"c": 100.0%')


def test_continuation_that_is_stopped_or_cut_off_is_marked(scripted_server, visit):
    playground = visit(scripted_server.url)
    ending = playground.page.locator("#text-ending")
    playground.set("Max tokens", "5")
    playground.submit_in("Tokens", "Digits")
    expect(ending).to_contain_text("Cut off at Max tokens (5).")
    playground.submit_in("Tokens", script("Hi"))
    expect(ending).to_be_hidden()

    playground.set("Max tokens", "4000")
    playground.submit_in("Tokens", "word " * 810)
    expect(ending).to_contain_text("the model's context is full")

    playground.page.get_by_label("Text to continue").fill(SLOW)
    playground.button("Continue").click()
    expect(playground.page.locator(".token").nth(2)).to_be_visible()
    playground.page.keyboard.press("Escape")
    expect(ending).to_have_text("Stopped before the end.")


@pytest.mark.parametrize("phone", [False, True], ids=["desktop", "phone"])
def test_context_shows_all_that_each_slice_holds_and_what_it_lacks(scripted_server, visit, phone):
    playground = visit(scripted_server.url, phone=phone)
    playground.submit_in("Context")
    example = playground.page.get_by_label("Text to probe").input_value()
    quotes = playground.page.locator("#slices blockquote")
    expect(quotes).to_have_text([example] * 4)
    assert ["Paris" in seen for seen in quotes.locator("mark").all_text_contents()] == [True, False, False, False]
    assert quotes.evaluate_all("all => all.every(quote => quote.scrollHeight === quote.clientHeight)")
    expect(quotes.first).to_be_in_viewport(ratio=1)


def test_tokens_with_no_spaces_between_them_wrap_on_a_phone(scripted_server, visit):
    playground = visit(scripted_server.url, phone=True)
    playground.submit_in("Tokens", script("1234567890" * 5 + "日本語" * 8))
    right_edges = playground.page.locator(".token").evaluate_all(
        "all => all.map(one => one.getBoundingClientRect().right)"
    )
    assert max(right_edges) <= playground.page.viewport_size["width"]
