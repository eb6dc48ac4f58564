"""How the playground renders an answer's Markdown."""

from importlib import resources

import pytest
from playwright.sync_api import expect

from tests.support.scripted_engine import script

pytest_plugins = ["tests.support.browser"]
pytestmark = pytest.mark.slow

CODE = "def greet(name):\n    return f\"<b>{name}</b> &amp; 'you'\""
DOCUMENT = f"""## Steps

Use **bold**, `main.py` and [the manual][manual].

3. Boil

4. Stir
   - slowly

```python
{CODE}

# More
```

| item | price |
| --- | ---: |
| tea | 2 |

> A quote
---
[manual]: http://127.0.0.1/manual
"""
MARKUP = [
    '<img src=x onerror="document.title=1"><script>document.title=1</script>',
    "<style>body { display: none }</style><iframe srcdoc=x></iframe>",
    "[run](javascript:document.title=1)",
]


def test_code_is_rendered_in_a_fixed_font_and_copied_as_written(scripted_server, visit):
    playground = visit(scripted_server.url)
    answer = playground.ask(script(f"Here:\n\n```python\n{CODE}\n```"))
    code = answer.locator("pre code")
    assert code.text_content() == CODE
    assert "monospace" in code.evaluate("code => getComputedStyle(code).fontFamily")
    expect(code.locator(".hljs-keyword")).to_have_text(["def", "return"])
    assert playground.copy(answer.locator(".code")) == CODE


def test_headings_lists_tables_and_links_are_rendered_within_a_phones_width(scripted_server, visit):
    playground = visit(scripted_server.url, phone=True)
    answer = playground.ask(script(DOCUMENT))
    expect(answer.locator("h2")).to_have_text("Steps")
    expect(answer.locator(".text strong")).to_have_text("bold")
    expect(answer.locator("ol[start='3'] > li")).to_have_count(2)
    expect(answer.get_by_role("cell", name="2")).to_have_css("text-align", "right")
    expect(answer.get_by_role("link")).to_have_attribute("href", "http://127.0.0.1/manual")
    assert playground.page.get_by_role("log").evaluate("log => log.scrollWidth === log.clientWidth")
    assert playground.copy(answer.locator(".buttons")) == DOCUMENT


def test_markup_stays_text_in_every_view(scripted_server, visit):
    playground = visit(scripted_server.url)
    page = playground.page
    text = "\n\n".join(MARKUP)
    answer = playground.ask(script(f"{text}\n\n```<script>\n{MARKUP[0]}\n```\n```html\n{MARKUP[0]}\n```"))
    expect(answer.locator(".text p")).to_have_text(MARKUP)
    expect(answer.locator("pre")).to_have_text([MARKUP[0], MARKUP[0]])
    playground.submit_in("Tokens", script(MARKUP[0]))
    expect(page.locator("#text")).to_contain_text(MARKUP[0])
    playground.submit_in("Context", MARKUP[0])
    expect(page.locator("#slices mark").first).to_have_text(MARKUP[0])
    assert page.locator("main :is(img, script, style, iframe, a)").count() == 0
    assert page.title() == "ModelServer"


def test_browser_refuses_to_parse_any_string_as_html(scripted_server, visit):
    page = visit(scripted_server.url).page
    refusal = page.evaluate("() => { try { document.body.innerHTML = 'x' } catch (error) { return error.message } }")
    assert "TrustedHTML" in refusal


def test_only_http_addresses_become_links_and_no_image_is_loaded(scripted_server, visit):
    text = (
        "[web](https://127.0.0.1/a) http://127.0.0.1/b ![cat](http://127.0.0.1/cat.png) "
        "[mail](mailto:a@example.com) [here](/logs) [host](//127.0.0.1/) ![dot](data:image/png;base64,AAAA) main.py"
    )
    answer = visit(scripted_server.url).ask(script(text))
    links = answer.locator("a").evaluate_all("all => all.map(link => [link.textContent, link.href, link.rel])")
    assert links == [
        ["web", "https://127.0.0.1/a", "noopener noreferrer"],
        ["http://127.0.0.1/b", "http://127.0.0.1/b", "noopener noreferrer"],
        ["Image: cat", "http://127.0.0.1/cat.png", "noopener noreferrer"],
    ]
    assert answer.locator("img").count() == 0


@pytest.fixture(scope="module")
def stream(browser):
    """Returns a function that feeds pieces to the renderer alone, with a frame after each: the most work it can get."""
    page = browser.new_page()
    folder = resources.files("modelserver_core.playground")
    libraries = ["vendor/markdown-it.umd.min.js", "vendor/highlight.min.js"]
    for name in [*libraries, "scripts/dom.js", "scripts/clipboard.js", "scripts/code.js", "scripts/markdown.js"]:
        page.add_script_tag(content=(folder / name).read_text(encoding="utf-8"))
    feed = """pieces => {
        let parsedCharacters = 0;
        markdownParser.parse = (text, found) => {
            parsedCharacters += text.length;
            return markdownit.prototype.parse.call(markdownParser, text, found);
        };
        const markdown = new StreamedMarkdown();
        for (const piece of pieces) {
            markdown.append(piece);
            markdown.drawIfGrown();
        }
        markdown.finish();
        return { html: markdown.element.innerHTML, parsedCharacters };
    }"""
    return lambda pieces: page.evaluate(feed, list(pieces))


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_answer_looks_the_same_however_it_is_split(stream, line_end):
    # A link's definition would have the whole text drawn again, which would hide a difference.
    text = DOCUMENT.replace("[manual]:", "Text\n#hashtag").replace("\n", line_end) * 2
    assert stream(text)["html"] == stream([text])["html"]


@pytest.mark.parametrize(
    ("opening", "repeated"),
    [("", "A short paragraph.\n\n"), ("```\n", "one = line(of_code)\n"), ("", "a word or two, and ")],
    ids=["many blocks", "one block of code", "one line"],
)
def test_twice_as_long_an_answer_costs_about_twice_as_much(stream, opening, repeated):
    short, long = (stream([opening, *[repeated] * count])["parsedCharacters"] for count in (1000, 2000))
    assert long < 2.5 * short
