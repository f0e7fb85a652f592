"""Reading a budget, dividing it, and finding the machine's limits."""

import math

import numpy as np
import pytest

from mlx_moe._streaming import memory
from mlx_moe._streaming.pools import Demand, pools_for
from mlx_moe._streaming.sizes import budget_of


def test_sizes():
    expected = {"8G": 8 * 10**9, "8GiB": 8 << 30, " 500 MB": 5 * 10**8, "1.5kib": 1536, "77": 77}
    expected |= {np.int64(5): 5, 4e9: 4 * 10**9, "Auto": "auto", "none": None, None: None}
    assert {given: budget_of(given) for given in expected} == expected


@pytest.mark.parametrize("given", ["", "G", "8 GG", "-1G", "8iB", "1e9", -1, True, math.nan, [8]])
def test_a_size_that_cannot_be_read(given):
    with pytest.raises(ValueError, match="expert_memory is"):
        budget_of(given)


def test_pools_keep_to_the_budget_and_give_each_layer_its_least(rng):
    for _ in range(300):
        kinds = [
            Demand(int(rng.integers(1, 300)), int(rng.integers(1, 9)), (int(size), 16))
            for size in rng.integers(1, 4, 3) * 1000
        ]
        demands = [kinds[index] for index in rng.integers(0, 3, rng.integers(1, 60))]
        least, total = max(d.least for d in demands), sum(d.whole for d in demands)
        for budget in (least, total, int(least + (total - least) * rng.uniform() ** 3)):
            pools = pools_for(budget, demands)
            assert 0.9 * budget - 10_000 <= sum(pool.nbytes for pool in pools) <= budget
            assert sorted(i for pool in pools for i in pool.layers) == list(range(len(demands)))
            assert all(pool.nbytes >= demands[i].least for pool in pools for i in pool.layers)


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/pod/box", "pod/memory.max"),
        ("0::/", "memory.high"),
        ("4:memory:/not/mounted", "memory/memory.limit_in_bytes"),
    ],
)
def test_a_containers_limit_bounds_the_budget(line, file, tmp_path, monkeypatch):
    files = {"self/cgroup": f"1:cpu:/\n{line}\n", "pod/box/memory.max": "max\n", file: "1000000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(memory, "_PROC", tmp_path)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr("mlx.core.get_active_memory", lambda: 0)
    assert memory.cautious_budget(400_000) == 300_000


def test_metals_working_set_is_the_room(monkeypatch):
    monkeypatch.setattr("mlx_moe._ext.is_on_gpu", lambda _: True)
    monkeypatch.setattr("mlx.core.device_info", lambda _: {"max_recommended_working_set_size": 900})
    monkeypatch.setattr("mlx.core.get_active_memory", lambda: 100)
    assert (memory.room(), memory.cautious_budget(300)) == (800, 300)
