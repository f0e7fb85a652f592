import json

import pytest

from mlx_moe._tuning import machine
from models import tiny


@pytest.fixture(autouse=True)
def tuning_cache(tmp_path, monkeypatch):
    """Keeps the user's own cache and engine out of the tests."""
    monkeypatch.delenv("MLX_MOE_ENGINE", raising=False)
    monkeypatch.setenv("MLX_MOE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def quiet(monkeypatch):
    """The other tests keep the machine too busy to tune."""
    monkeypatch.setattr(machine, "require_quiet", lambda: None)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("checkpoint"), **tiny.steady_routing())


@pytest.fixture(scope="session")
def shardable(tmp_path_factory):
    """Every mlx-lm that we support can shard this architecture."""
    return tiny.save(tmp_path_factory.mktemp("shardable"), "deepseek_v3")


@pytest.fixture
def dataset(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    lines = [json.dumps({"text": f"{n} squared is {n * n}, of course."}) for n in range(8)]
    for split in ("train", "valid", "test"):
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    return folder
