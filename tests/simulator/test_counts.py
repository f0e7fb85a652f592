"""The goals for Apple GPUs, in the simulator's counts."""

import importlib
from pathlib import Path

import numpy as np
import pytest


@pytest.mark.long
def test_goals(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    comparisons = importlib.import_module("counts").compare()
    assert sum(c.rows_per_expert >= 64 for c in comparisons) == 4
    for c in comparisons:
        assert c.ours.launches <= (3 if c.tokens == 1 else 6)
        assert 0 <= c.padding(c.ours) <= c.padding(c.stock)

        rows = np.array([count for count in c.rows_by_expert if count])
        tile_rows = 4 if c.rows_per_expert < 4 else 16 if c.rows_per_expert < 64 else 64
        assert 1 <= c.reads(c.ours) <= np.ceil(rows / tile_rows).mean()
        if c.rows_per_expert < 4:
            # MLX is known to read once for each row here, which checks the counter itself.
            assert c.reads(c.stock) == pytest.approx(rows.mean())

        most = 0.5 if c.engine == "simdgroup" and c.rows_per_expert >= 64 else 1
        assert c.ours.device_bytes < most * c.stock.device_bytes
