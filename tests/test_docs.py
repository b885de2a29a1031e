import re
from pathlib import Path
from unittest.mock import patch

import pytest

from sparsefly.envs.registry import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def with_code(page):
    # The README trains a policy to the end.
    marks = [pytest.mark.slow] if page.name == "README.md" else []
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [with_code(page) for page in PAGES if python_blocks(page)])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    with patch.dict(TASKS):  # a page may register one
        for block in python_blocks(page):
            exec(compile(block, page.name, "exec"), namespace)


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    targets = {
        page: {
            (page.parent / link).resolve()
            for link in re.findall(r"\]\(([\w./-]+\.\w+|LICENSE)[)#]", page.read_text("utf-8"))
        }
        for page in PAGES
    }
    assert not [path for paths in targets.values() for path in paths if not path.exists()]
    assert {page.resolve() for page in PAGES[1:]} <= targets[PAGES[0]]
