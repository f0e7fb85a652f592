"""mlx-vlm, the oldest mlx-lm that we support, and someone else's server."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import mlx_lm
import pytest

import mlx_moe
from models import layouts
from models.environments import python_with
from models.processes import served_answer

pytestmark = pytest.mark.long

FOLDER = Path(__file__).parent
OLDEST = "0.31.3"


def assert_passes(python, *arguments):
    command = [python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-4000:]


def test_mlx_vlm(tmp_path):
    packages = ["mlx-vlm==0.8.6", "mlx-audio==0.6.5"]
    python = python_with(tmp_path / "venv", "requests", "httpx", without_dependencies=packages)
    assert_passes(python, FOLDER / "vlm_checks.py")


@pytest.fixture(scope="module")
def older(tmp_path_factory):
    """The server's own list has PyTorch and more, which serving text does not need."""
    needs = ["fastapi", "uvicorn", "psutil", "prometheus-client", "jsonschema", "requests"]
    return python_with(
        tmp_path_factory.mktemp("older"),
        *(f"mlx-lm=={OLDEST}", "python-multipart", *needs),
        without_dependencies=["vllm-mlx==0.6.0"],
    )


@pytest.mark.xdist_group("older")
def test_the_oldest_mlx_lm_passes_the_model_tests(older):
    required = importlib.metadata.requires("mlx-moe-kernels")
    assert any(re.match(rf"mlx-lm>={OLDEST}\b", line) for line in required)
    # The tuner has nothing to do with mlx-lm.
    assert_passes(older, FOLDER, "--ignore", FOLDER / "test_tuning.py")


@pytest.mark.xdist_group("older")
def test_another_projects_server_answers_from_a_publishers_checkpoint(older, tmp_path, monkeypatch):
    source = layouts.plain(tmp_path / "plain", "qwen3_moe")
    packed, _ = layouts.quantized(source, tmp_path, "fp8")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    server = ["vllm-mlx", "serve", packed, "--offline", "--served-model-name", "default_model"]
    answer, log = served_answer([older, "-m", "mlx_moe.cli", "run", *server], tmp_path, "Hello", 6)
    assert "mlx_moe: 2 of 2 expert layers" in log
    expected = mlx_lm.generate(*mlx_moe.load(packed), "Hello", max_tokens=6)
    assert answer.strip() == expected.strip() != ""
