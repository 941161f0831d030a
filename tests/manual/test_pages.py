"""The manual keeps up with the package. `make docs` checks its links."""

import ast
import contextlib
import inspect
import re
from pathlib import Path

import pytest

import ppl_devices
from ppl_devices import DevicePolicy
from scripts import chart

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT / "docs").as_posix(): path.read_text(encoding="utf-8")
    for path in sorted(ROOT.glob("docs/**/*.md"))
}
README = (ROOT / "README.md").read_text(encoding="utf-8")


def snippets(page):
    """The blocks of Python, and the inline code that is Python."""
    for block in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        yield ast.parse(block)
    for span in re.findall(r"`([^`]+)`", re.sub(r"(?ms)^```.*?^```", "", page)):
        with contextlib.suppress(SyntaxError):
            yield ast.parse(span)


def meaning(node):
    """The function or attribute of ours that `node` names, or None."""
    match node:
        case ast.Attribute(ast.Name("policy") | ast.Call(ast.Name("DevicePolicy")), attr):
            return getattr(DevicePolicy("cpu"), attr)
        case ast.Name(name) if name in ppl_devices.__all__:
            return getattr(ppl_devices, name)


def misuses(page):
    for node in (node for snippet in snippets(page) for node in ast.walk(snippet)):
        try:
            if not isinstance(node, ast.Call):
                meaning(node)
            elif function := meaning(node.func):
                function = ppl_devices.to_arviz if function.__name__ == "to_arviz" else function
                named = {keyword.arg: None for keyword in node.keywords if keyword.arg}
                inspect.signature(function).bind_partial(*node.args, **named)
        except (AttributeError, TypeError) as error:
            if ast.unparse(node) != "policy.py":
                yield f"{ast.unparse(node)}: {error}"


def test_a_wrong_name_or_argument_is_noticed():
    page = "`policy.teleport`, `to_cpu(a, b)`, `policy.move(a)`\n```python\npolicy.fit(n=1)\n```"
    assert len(list(misuses(page))) == 3


@pytest.mark.parametrize("name", ["README.md", *PAGES])
def test_a_page_uses_real_names_and_arguments(name):
    assert list(misuses(PAGES.get(name, README))) == []


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\]\(docs/([^)]*\.md)\)", README.split("## Manual")[1])) == set(PAGES)


def test_the_reference_has_the_public_names_and_no_others():
    modules = (ppl_devices, ppl_devices.sparse)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert set(re.findall(r"^::: (\S+)", PAGES["api.md"], re.MULTILINE)) == public


@pytest.mark.slow
def test_the_messages_quoted_as_ours_are_in_the_source():
    ours = PAGES["errors.md"].split("## From ppl_devices")[1]
    quoted = re.findall(r'^\| "(.*?)" \|', ours, re.MULTILINE)
    strings = "\n".join(
        node.value
        for path in (ROOT / "ppl_devices").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    )
    assert len(quoted) > 10
    assert [message for message in quoted if message not in strings] == []


def test_the_chart_has_the_performance_pages_figures():
    assert str(chart.figures()) in chart.CHART.read_text(encoding="utf-8"), "Run make chart."
