"""Checkpoints that the publishers' own libraries wrote, beside the logits that those give.

PUBLISHED may name a model and its layouts, in place of the tiny ones. Granite takes minutes:

    PUBLISHED="ibm-granite/granite-3.1-1b-a400m-instruct fp8 ct-int4 plain" \\
        pytest -m long -s tests/models/test_publishers.py
"""

import os
import re
import subprocess
from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from mlx.utils import tree_flatten

import mlx_moe
from mlx_moe._checkpoints.files import tensors_in
from mlx_moe._checkpoints.hook import installed
from mlx_moe._models.layers import expert_layers
from models import tiny
from models.environments import python_with

pytestmark = [pytest.mark.long, pytest.mark.xdist_group("publishers")]

MODELS = [os.environ["PUBLISHED"]] if "PUBLISHED" in os.environ else ["qwen3_moe", "mixtral"]


@pytest.fixture(scope="module")
def publishers(tmp_path_factory):
    return python_with(
        tmp_path_factory.mktemp("publishers"),
        *("torch==2.13.0", "compressed-tensors==0.21.0", "nvidia-modelopt==0.49.0", "accelerate"),
        without_dependencies=["autoawq==0.2.9", "auto-gptq==0.7.1"],
    )


def bytes_of(*modules):
    return sum(array.nbytes for m in modules for _, array in tree_flatten(m.parameters()))


def check(folder):
    with installed():
        model = mlx_lm.utils.load_model(folder)[0]
    report = mlx_moe.status(model)
    assert len(report.fused) == len(model.layers) and not report.widened
    tensors = tensors_in(folder, "*.safetensors").values()
    stored = sum(t.nbytes for t in tensors if re.search(r"\.experts\.|put_linear", t.name))
    ratio = bytes_of(*(layer.module for layer in expert_layers(model))) / stored

    tokens, expected = (mx.load(str(folder / f"{name}.npy")) for name in ("tokens", "logits"))
    narrow = mx.median(tiny.row_errors(model(tokens), expected)).item()
    model.set_dtype(mx.float32)
    logits = model(tokens)
    wide = tiny.row_errors(logits, expected).max().item()
    print(f"{folder.name}: {narrow:.1e} in bfloat16, {wide:.1e} in float32, {ratio:.3f}x the bytes")
    assert ratio < 1.1 and narrow < 0.05
    # compressed-tensors rounds NVFP4's values to bfloat16 as it unpacks them.
    tiny.assert_same_logits(logits, expected, 2**-7 if folder.name == "ct-nvfp4" else 1e-4)


@pytest.mark.parametrize("model", MODELS)
def test_logits_and_bytes(model, publishers, tmp_path):
    name, *layouts = model.split()
    script = Path(__file__).with_name("publishers.py")
    ended = subprocess.run([publishers, script, name, tmp_path, *layouts], capture_output=True)
    assert ended.returncode == 0, ended.stderr.decode()[-2000:]
    folders = sorted(file.parent for file in tmp_path.glob("*/logits.npy"))
    assert len(folders) == (len(layouts) or 14)
    for folder in folders:
        check(folder)
