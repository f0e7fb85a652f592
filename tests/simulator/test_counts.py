"""The goals for Apple GPUs, in the simulator's counts."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.long
def test_goals(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    comparisons = importlib.import_module("counts").compare()
    assert sum(c.rows_per_expert >= 128 for c in comparisons) == 2
    for c in comparisons:
        assert c.ours.launches <= (3 if c.tokens <= 8 else 6)
        # In a tile of eight rows, each SIMD group reads x for itself.
        assert c.ours.device_bytes < c.stock.device_bytes or 4 <= c.rows_per_expert < 16
        assert c.ours.matrix_instructions <= c.stock.matrix_instructions
        assert 1 <= c.reads(c.ours) <= c.reads(c.stock)
        rows = np.array([count for count in c.rows_by_expert if count])
        if c.rows_per_expert >= 128:
            bm = 128 if c.engine == "nax" else 32
            assert c.reads(c.ours) == pytest.approx(np.ceil(rows / bm).mean())
        if c.rows_per_expert < 4:
            # MLX is known to read once for each row here, which checks the counter itself.
            assert c.reads(c.stock) == pytest.approx(rows.mean())
