"""The Python snippets of each page run, in order, as one program. What it links to or names exists."""

import inspect
import re
import runpy
from functools import reduce
from pathlib import Path
from unittest import mock

import pytest

import tracekern as tk
from tracekern.translate.rules import RULES

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
ONE_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_snippets_run_and_print_what_is_shown(page, tmp_path, capsys):
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    with mock.patch.dict("os.environ", ONE_RANK), mock.patch.dict(RULES):  # one page adds a rule
        assert "tk" in runpy.run_path(str(script))
    printed = capsys.readouterr().out
    for shown in blocks(page, "text"):
        assert shown in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_no_snippet_is_fenced_so_that_it_would_not_run(page):
    fences = re.findall(r"(?m)^ *```.*", page.read_text())
    assert set(fences[::2]) <= {"```python", "```text", "```sh"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    for name in re.findall(r"`([\w/]+\.py)`", page.read_text()):
        assert (ROOT / name).exists() or any((ROOT / "tracekern").rglob(name)), name


def test_the_api_page_has_every_name_and_its_signature():
    page = (ROOT / "docs/api.md").read_text()
    assert not [name for name in tk.__all__ if not re.search(rf"`(tk\.)?{name}\b", page)]
    shown = dict(re.findall(r"(?m)^(?:###|\|) `([\w.]+)\(([^)]*)\)`", page))
    del shown["compile"]  # a method of what `lower` returns
    assert {"jit", "associative_scan", "tile_map", "testing.check"} <= shown.keys()
    for name, text in shown.items():
        signature = inspect.signature(reduce(getattr, name.split("."), tk))
        bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
        actual = str(inspect.Signature(bare)).replace(" /,", "").replace("fn=None", "fn")
        assert f"({text})" == actual


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme]


def test_the_guide_lists_every_example():
    guide = (ROOT / "docs/guide.md").read_text().partition("## Examples")[2]
    assert not [path.name for path in ROOT.glob("examples/*.py") if f"(../examples/{path.name})" not in guide]
