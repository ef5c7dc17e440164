"""The Python snippets of each page run, in order, as one program."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {
    path: re.findall(r"(?ms)^```python\n(.*?)^```", path.read_text())
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}


@pytest.mark.parametrize("page", [page for page, snippets in PAGES.items() if snippets], ids=lambda page: page.stem)
def test_snippets_run(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(PAGES[page]))
    assert "tk" in runpy.run_path(str(script))
