"""The playground's one page, which pods and the gateway both serve. It loads nothing from anywhere."""

import base64
import functools
import hashlib
from importlib import resources

PATH = "/ui"
_SCRIPTS = ("api.js", "chat.js", "tokens.js", "context.js", "page.js")


def is_wanted(path: str, accept: str) -> bool:
    return path == PATH or (path == "/" and "text/html" in accept)


@functools.cache
def page() -> tuple[bytes, dict[str, str]]:
    """The body and its headers. The policy lets no other script run, whatever a model writes."""
    files = resources.files(__name__)
    style = (files / "style.css").read_text(encoding="utf-8")
    script = "\n".join((files / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    html = (files / "index.html").read_text(encoding="utf-8").replace("/*style*/", style).replace("/*script*/", script)
    script_hash, style_hash = (
        base64.b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in (script, style)
    )
    policy = (
        f"default-src 'none'; script-src 'sha256-{script_hash}'; style-src 'sha256-{style_hash}'; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    headers = {"content-type": "text/html; charset=utf-8", "content-security-policy": policy, "vary": "Accept"}
    return html.encode(), headers
