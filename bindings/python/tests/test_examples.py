"""The README's and the manual's snippets, and the training example."""

import re
import runpy
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "../../README.md", "../../docs/python.md", "../../docs/migrating.md"])
def test_snippets_run(page):
    snippets, names = re.findall(r"^```python\n(.*?)^```", (PACKAGE / page).read_text(), re.MULTILINE | re.DOTALL), {}
    for snippet in snippets:
        exec(snippet, names)  # noqa: S102
    assert names["out"].isfinite().all()


@pytest.mark.parametrize("model", ["gpt2", "llama"])
def test_training_follows_pytorchs_attention(model, device, monkeypatch, capsys):
    sizes = f"--steps 8 --batch 2 --length 32 --layers 1 --heads 4 --rate 0.01 --device {device}"
    monkeypatch.setattr(sys, "argv", f"train.py --model {model} --attention tilefold sdpa {sizes}".split())
    runpy.run_path(str(PACKAGE / "examples/train.py"), run_name="__main__")
    printed = capsys.readouterr().out
    first, last = map(float, re.findall(r"tilefold step .* loss (\S+)", printed))
    gaps = [float(gap) for gap in re.findall(r"at most (\S+)%", printed)]
    assert last < first and len(gaps) == 2 and max(gaps) < (2 if device.type == "cuda" else 0.01)
