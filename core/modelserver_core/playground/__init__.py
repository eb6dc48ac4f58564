"""The playground: one self-contained page, which pods and the gateway both serve."""

import base64
import functools
import hashlib
from importlib import resources

PATH = "/ui"
_LIBRARIES = ("markdown-it.umd.min.js", "highlight.min.js")
_STYLES = ("page.css", "chat.css", "markdown.css", "probabilities.css")
# They are joined into one script in this order, so each may use what the earlier ones define.
_SCRIPTS = (
    "dom.js",
    "problems.js",
    "settings.js",
    "keys.js",
    "api.js",
    "models.js",
    "view.js",
    "clipboard.js",
    "code.js",
    "markdown.js",
    "snippets.js",
    "pictures.js",
    "tool_calls.js",
    "answer.js",
    "chat.js",
    "chart.js",
    "tokens.js",
    "context.js",
    "page.js",
)


def is_requested(path: str, accept: str) -> bool:
    """Tell whether a GET asks for the playground: at its own path, or at `/` from a browser."""
    return path == PATH or (path == "/" and "text/html" in accept)


@functools.cache
def page() -> tuple[bytes, dict[str, str]]:
    """Return the page and its headers. Its content security policy lets no other script run, whatever a model says."""
    style = "\n".join(_read(f"styles/{name}") for name in _STYLES)
    libraries = [_read(f"vendor/{name}") for name in _LIBRARIES]
    script = "\n".join(_read(f"scripts/{name}") for name in _SCRIPTS)
    script_tags = "".join(f"<script>{library}</script>" for library in libraries)
    script_tags += f'<script type="module">{script}</script>'
    html = _read("index.html").replace("/*style*/", style).replace("<!--scripts-->", script_tags)
    script_hashes = " ".join(_hash_source(text) for text in (*libraries, script))
    policy = (
        f"default-src 'none'; script-src {script_hashes}; style-src {_hash_source(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        # With these two, the browser refuses to parse any string as HTML.
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy, "vary": "Accept"}
    return html.encode(), headers


def _read(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")


def _hash_source(text: str) -> str:
    """Return the words with which a content security policy allows this inline script or style."""
    digest = base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
    return f"'sha256-{digest}'"
