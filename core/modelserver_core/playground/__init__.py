"""The playground: one self-contained page, which pods and the gateway both serve."""

import base64
import functools
import hashlib
from importlib import resources

PATH = "/ui"
# They are joined into one script in this order, so each may use what the earlier ones define.
_SCRIPTS = ("api.js", "view.js", "pictures.js", "chat.js", "tokens.js", "context.js", "page.js")


def is_requested(path: str, accept: str) -> bool:
    """Tell whether a GET asks for the playground: at its own path, or at `/` from a browser."""
    return path == PATH or (path == "/" and "text/html" in accept)


@functools.cache
def page() -> tuple[bytes, dict[str, str]]:
    """Return the page and its headers. Its content security policy lets no other script run, whatever a model says."""
    style = _read("style.css")
    script = "\n".join(_read(name) for name in _SCRIPTS)
    html = _read("index.html").replace("/*style*/", style).replace("/*script*/", script)
    policy = (
        f"default-src 'none'; script-src 'sha256-{_sha256(script)}'; style-src 'sha256-{_sha256(style)}'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy, "vary": "Accept"}
    return html.encode(), headers


def _read(name: str) -> str:
    return (resources.files(__name__) / name).read_text(encoding="utf-8")


def _sha256(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
