"""The examples that generate, with the real models, which they download."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    ("name", "words"), [("chat", ["Paris", "Seine"]), ("transcribe", ["weather is nice today", "for a walk"])]
)
def test_an_example(name, words, tmp_path, monkeypatch, capsys):
    try:
        transformers.AutoConfig.from_pretrained(re.findall(r'MODEL = "(.*)"', (EXAMPLES / f"{name}.py").read_text())[0])
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert all(word in printed for word in words), printed
