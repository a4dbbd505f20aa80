"""Runs the manual's examples, and follows its links. tests/gpu runs the examples that need a GPU."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import manual_pages
import pytest
import torch
import torch.distributed as dist
from manual_pages import PAGES, ROOT, examples, mislabelled

import spotweld


@pytest.fixture
def lone_rank(monkeypatch):
    """Stands in for torchrun."""
    join = functools.partial(dist.init_process_group, store=dist.HashStore(), rank=0, world_size=1)
    monkeypatch.setattr(dist, "init_process_group", join)
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize("page", manual_pages.pages_to_run(on_gpu=False), ids=lambda page: page.stem)
@pytest.mark.filterwarnings("error::spotweld.FallbackWarning")
def test_a_pages_examples_run(page, tmp_path, monkeypatch, lone_rank):
    monkeypatch.chdir(tmp_path)
    with torch.enable_grad():  # As in a reader's script.
        manual_pages.run(page)


def test_no_python_block_escapes_the_tests():
    assert [(page.name, block) for page in PAGES for block in mislabelled(page)] == []


@pytest.mark.parametrize("block", ["```py\nf(\n```", "```\nf(x)\n```", "~~~\n>>> 1\n~~~", "- a\n  ```\n  f(x)\n  ```"])
def test_a_block_that_would_not_run_is_noticed(block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nf(x)\n```\n\n```\nSome output: 3 kernels\n```\n\n{block}\n")
    assert len(mislabelled(page)) == 1


@pytest.mark.parametrize("example, error", [("torch.ones(1)", NameError), (">>> 1 + 1\n3", AssertionError)])
def test_a_wrong_example_fails(example, error, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\n{example}\n```\n")
    with pytest.raises(error):
        manual_pages.run(page)


@pytest.mark.skipif(shutil.which("cc") is None, reason="it needs a C compiler")
@pytest.mark.parametrize(
    "page, given",
    [
        ("deployment", "float* data, int64_t* shape"),
        ("sessions", "SpotweldProgram* program, DLTensor scale"),
        ("generation", "SpotweldProgram* program, int64_t* tokens, size_t count, SpotweldTokenCallback on_token"),
    ],
)
def test_the_example_in_c_compiles(page, given):
    (sample,) = examples(ROOT / "docs" / f"{page}.md", "c")
    source = f"#include <stdio.h>\n#include <spotweld/runtime.h>\nvoid f({given}) {{\n{sample}}}\n"
    headers = Path(spotweld.__file__).with_name("include")
    subprocess.run(["cc", "-Werror", "-fsyntax-only", f"-I{headers}", "-xc", "-"], input=source, text=True, check=True)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)  # In code, `f[0](x)` is no link.
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
