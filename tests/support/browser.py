"""Opens the playground in Chromium. A test module gets the fixtures by naming this module in `pytest_plugins`.

SCREENSHOTS names a folder in which to keep pictures of the page.
"""

import os
import shutil
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.machine import unavailable

PHONE = {"width": 360, "height": 640}
DESKTOP = {"width": 1200, "height": 720}
# The browser resolves this name to loopback itself, but does not trust it as it trusts localhost.
_UNTRUSTED_HOST = "playground.test"
expect.set_options(timeout=60_000)


class Playground:
    """What a user does on the page. `page` is Playwright's."""

    def __init__(self, page):
        self.page = page
        self.message = page.get_by_label("Message")
        self.model = page.get_by_label("Model", exact=True)
        self.banner = page.locator("#problem")
        self.answers = page.locator(".answer")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def open_view(self, name):
        self.page.get_by_role("tab", name=name).click()

    def open_settings(self):
        if self.page.locator("#settings").is_hidden():
            self.button("Settings").click()

    def set(self, label, value):
        self.open_settings()
        field = self.page.get_by_label(label)
        field.fill(value)
        field.blur()

    def send(self, text):
        self.message.fill(text)
        self.message.press("Enter")

    def ask(self, text):
        """Send a message, wait until it has been answered or has failed, and return the last answer."""
        self.send(text)
        self.wait_until_idle()
        return self.answers.last

    def submit_in(self, view, text=None):
        """Submit the form of the Tokens or the Context view, and wait for the outcome."""
        self.open_view(view)
        field = self.page.get_by_role("tabpanel").get_by_role("textbox")
        if text is not None:
            field.fill(text)
        field.press("Enter")
        self.wait_until_idle()

    def wait_until_idle(self):
        expect(self.page.locator("[aria-busy=true]")).to_have_count(0)

    def request_sent_by(self, action):
        """Return the body of the chat request that `action` causes, once that has been answered."""
        with self.page.expect_request("**/v1/chat/completions") as sent:
            action()
        self.wait_until_idle()
        return sent.value.post_data_json

    def copy(self, within):
        """Click the Copy button in an element, and return what then can be pasted."""
        button = within.get_by_role("button", name="Copy")
        # The button says "Copied" only for a moment, which polling could miss.
        watch = button.evaluate_handle("""button => ({ label: new Promise(resolve => {
            new MutationObserver(() => resolve(button.textContent)).observe(button, { childList: true });
        }) })""")
        button.click()
        assert watch.evaluate("watch => watch.label") == "Copied"
        other_page = self.page.context.new_page()
        other_page.set_content("<textarea></textarea>")
        other_page.locator("textarea").press("ControlOrMeta+V")
        pasted = other_page.locator("textarea").input_value()
        other_page.close()
        return pasted

    def copy_request(self, language):
        """Return the last answer's request as `curl` or as `Python`."""
        self.button("curl / Python").last.click()
        caption = self.page.get_by_role("dialog").locator("figcaption", has_text=language)
        snippet = self.copy(caption)
        self.save_screenshot("request")
        self.button("Close").click()
        return snippet

    def save_screenshot(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder, f"{name}.png"))


# Not for the whole session: while Playwright runs, its event loop keeps async tests from starting theirs.
@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        unavailable("Chromium is not installed")
    arguments = ["--disable-quic", "--no-proxy-server", f"--host-resolver-rules=MAP {_UNTRUSTED_HOST} 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def visit(browser):
    """Opens pages, which must raise no error, break no content security policy and load nothing from elsewhere."""
    contexts = []
    hosts = set()
    errors = []

    def on_console_message(message):
        if "Content Security" in message.text:
            errors.append(message.text)

    def open_playground(url, *, phone=False, dark=False, models=None):
        """`models` replaces the entries of /v1/models."""
        context = browser.new_context(
            viewport=PHONE if phone else DESKTOP, has_touch=phone, color_scheme="dark" if dark else "light"
        )
        contexts.append(context)
        page = context.new_page()
        page.on("request", lambda request: hosts.add(urlsplit(request.url).hostname))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", on_console_message)
        if models is not None:
            page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))
        page.goto(url)
        page.locator("#model option, #problem span").first.wait_for(state="attached")
        return Playground(page)

    yield open_playground
    for context in contexts:
        context.close()
    assert errors == []
    assert hosts <= {"127.0.0.1", _UNTRUSTED_HOST}
