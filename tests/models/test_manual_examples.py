"""The examples that load a model, with a tiny checkpoint in place of their path."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/models.md", "docs/checkpoints.md", "docs/streaming.md"]
)
def test_patching_example(page, checkpoint, capsys):
    example = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
    exec(re.sub(r'(?<=load\()".*?"', repr(str(checkpoint)), example), {})
    assert "2 of 2 expert layers" in capsys.readouterr().out
