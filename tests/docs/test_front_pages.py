"""The first examples run, and the structs' page shows them as they are."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from pb_runtime.wire import structs

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LAYOUTS = [name for name, value in vars(structs).items() if isinstance(value, structs.Layout)]


@pytest.mark.parametrize(
    ("page", "output"), [("README.md", b"[0 2 4]\n"), ("docs/functions.md", b"")]
)
def test_the_first_example_runs(tmp_path, page, output):
    program = re.search(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)[1]
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert (done.stdout, done.stderr) == (output, b"")


@pytest.mark.parametrize("name", sorted(set(LAYOUTS) - {"StringShm"}))
def test_each_struct_is_drawn_as_it_is_declared(name):
    layout = getattr(structs, name)
    page = (ROOT / "docs/structs.md").read_text("utf-8")
    drawing = re.search(rf"## {name} \({layout.size} bytes\)\n\n```\n(.*?)```", page, re.S)[1]
    drawn = {field: int(offset) for offset, field in re.findall(r"(\d+) [ui]\d+ +(\w+)", drawing)}
    assert drawn == {field: layout.offset_of(field) for field in layout.fields if field != "_"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
