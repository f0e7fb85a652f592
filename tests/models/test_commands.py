"""`mlx-moe tune`, and the commands that wrap mlx-lm's."""

import io
import json

import mlx.core as mx
import mlx_lm
import pytest

import mlx_moe
from mlx_moe._tuning import tuner
from mlx_moe.cli import main
from models import tiny
from models.processes import COMMAND, served_answer

LINE = "mlx_moe: 2 of 2 expert layers"
WRAPPED = ["generate", "chat", "serve", "lora", "benchmark", "perplexity"]


def run(capsys, *argv):
    status = main(list(map(str, argv)))
    captured = capsys.readouterr()
    return status, captured.out, captured.err


def patched_text(checkpoint, prompt, tokens):
    model, tokenizer = mlx_lm.load(checkpoint)
    mlx_moe.patch(model)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=tokens)


def test_generate(checkpoint, capsys, monkeypatch):
    expected = patched_text(checkpoint, "Hello", 6)
    monkeypatch.setenv("MLX_MOE_ENGINE", mlx_moe.engines()[0])
    monkeypatch.delattr(mx, "gather_qmm")
    status, out, err = run(capsys, "generate", "--model", checkpoint, "-p", "Hello", "-m", 6)
    assert status == 0 and expected and expected in out and err.count(LINE) == 1


def test_chat(checkpoint, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\nq\n"))
    status, out, err = run(capsys, "chat", "--model", checkpoint, "-m", 6)
    assert status == 0 and patched_text(checkpoint, "Hello", 6) in out and LINE in err


def test_the_server_answers_an_http_client(checkpoint, tmp_path):
    answer, log = served_answer([*COMMAND, "serve", "--model", checkpoint], tmp_path, "Hello", 6)
    assert answer == patched_text(checkpoint, "Hello", 6) and LINE in log


def test_benchmark(checkpoint, capsys):
    status, out, err = run(capsys, "benchmark", "--model", checkpoint, "-p", 8, "-g", 2, "-n", 1)
    assert status == 0 and "generation_tps" in out and LINE in err


def test_perplexity(checkpoint, capsys, monkeypatch):
    # mlx-lm would download a data set.
    monkeypatch.setattr("mlx_lm.perplexity.load_data", lambda *_, **__: tiny.tokens(2, 16))
    status, out, err = run(capsys, "perplexity", "--model", checkpoint)
    assert status == 0 and "Perplexity: " in out and LINE in err


@pytest.mark.long
def test_lora_trains_the_experts(checkpoint, dataset, tmp_path, capsys):
    """Long, since MLX compiles the training step's fused operations."""
    options = ["--train", "--data", dataset, "--iters", 2, "--batch-size", 2, "--num-layers", 2]
    status, _, err = run(
        capsys, "lora", "--model", checkpoint, *options, "--adapter-path", tmp_path
    )
    assert status == 0 and LINE in err
    adapter = mx.load(str(tmp_path / "adapters.safetensors"))
    assert adapter["model.layers.0.mlp.switch_mlp.down_proj.lora_b"].any()
    err = run(capsys, "generate", "--model", checkpoint, "--adapter-path", tmp_path, "-m", 2)[2]
    assert "2 under LoRA" in err


def test_tune(checkpoint, capsys, tuning_cache, monkeypatch):
    monkeypatch.setattr(tuner, "THOROUGH", tuner.Effort((1, 8), 0.005))
    status, out, err = run(capsys, "tune", "--model", checkpoint)
    assert status == 0 and "64 x 64, affine4/32" in out and "0/2" in err
    (file,) = tuning_cache.iterdir()
    assert list(json.loads(file.read_text())["winners"]) == ["1", "8"]
    assert "2 tuned" in run(capsys, "generate", "--model", checkpoint, "-m", 1)[2]


def test_tune_needs_quantized_experts(tmp_path, capsys):
    status, _, err = run(capsys, "tune", "--model", tiny.save(tmp_path, quantized=False))
    assert status == 2 and "not quantized" in err


@pytest.mark.parametrize("command", [*WRAPPED, "tune"])
def test_bad_input_gets_one_line(command, checkpoint, tmp_path, capsys, monkeypatch):
    for path, why in ((tmp_path / "missing", "is not a folder"), (tmp_path, "has no config.json")):
        status, out, err = run(capsys, command, "--model", path)
        assert (status, out, err.count("\n")) == (2, "", 1) and why in err and str(path) in err
    monkeypatch.setenv("MLX_MOE_ENGINE", "abacus")
    status, _, err = run(capsys, command, "--model", checkpoint)
    assert (status, err.count("\n")) == (2, 1) and "'abacus' is not available" in err


@pytest.mark.parametrize("command", WRAPPED)
def test_help_has_both_sets_of_flags(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    out = capsys.readouterr().out
    assert "--expert-parallel" in out and "--model" in out
