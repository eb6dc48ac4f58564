import re

import yaml

from tests.support.machine import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# They end a command, or an attempt inside a pod, and reach no status.
ELSEWHERE = {"CannotListen", "InvalidSettings", "ChainChanged"}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", item.lower()).replace(" ", "-") for item in headings]


def test_every_reason_has_its_advice():
    sources = [file for folder in ("core", "operator", "serving") for file in (ROOT / folder).rglob("*.py")]
    pattern = r'(?:Failure|Problem\.of|Fatal)\(\s*"([A-Z]\w+)"'
    reasons = {reason for file in sources for reason in re.findall(pattern, file.read_text())}
    page = (ROOT / "docs/troubleshooting.md").read_text()
    assert (len(reasons) > 40, {reason for reason in reasons - ELSEWHERE if f"`{reason}`" not in page}) == (True, set())


def test_every_helm_value_is_described():
    values, text = (
        yaml.safe_load((ROOT / "charts/modelserver/values.yaml").read_text()),
        "".join(map(type(ROOT).read_text, PAGES)),
    )
    names = {name for key, value in values.items() for name in (key, *(value if isinstance(value, dict) else ()))}
    assert {name for name in names if not re.search(rf"[`.]{name}[`.]", text)} == set()
