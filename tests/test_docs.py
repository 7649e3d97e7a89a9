import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "outcome"),
    [
        ("usage.md", lambda names: names["result"].bytes <= 20_000 and names["output"].shape == (5, 8)),
        ("training.md", lambda names: (names["tickets"].remaining, names["narrow"][0].out_channels) == (0.5, 16)),
        ("highway.md", lambda names: names["result"].layers[1].form.startswith("sparse codebook")),
    ],
)
def test_python_examples_run(tmp_path, monkeypatch, page, outcome):
    monkeypatch.chdir(tmp_path)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL):
        exec(example, names)
    assert outcome(names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_source_paths_exist(page):
    text = page.read_text()
    links = [page.parent / link for link in re.findall(r"\]\(([\w./-]+)[#)]", text)]
    sources = [
        ROOT / path
        for path in re.findall(r"\b(?:benchmarks|compressor|exporters|onnxpress|runtime|tests)/[\w/]+\.py", text)
    ]
    assert [path for path in links + sources if not path.exists()] == []
