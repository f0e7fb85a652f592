"""`mlx-moe tune`, and the commands that wrap mlx-lm's."""

import io
import json
import os
import shutil
import socket
import subprocess

import mlx.core as mx
import mlx_lm
import pytest

import mlx_moe
from mlx_moe._models.report import Report
from mlx_moe._tuning import tuner
from mlx_moe.cli import main
from models import tiny
from models.processes import COMMAND, LOOPBACK, free_ports, served_answer

LINE = "mlx_moe: 2 of 2 expert layers"
# The thread that fails to load ends by SystemExit, which only pytest reports.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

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


def test_tune(checkpoint, capsys, tuning_cache, monkeypatch, quiet):
    monkeypatch.setattr(tuner, "THOROUGH", tuner.Effort((1, 16), 0.005))
    status, out, err = run(capsys, "tune", "--model", checkpoint)
    assert status == 0 and "64 x 64, affine4/32" in out and "0/2" in err
    (file,) = tuning_cache.iterdir()
    assert list(json.loads(file.read_text())["winners"]) == ["1", "16"]
    assert "2 tuned" in run(capsys, "generate", "--model", checkpoint, "-m", 1)[2]


def test_tune_needs_experts(tmp_path, capsys):
    status, _, err = run(capsys, "tune", "--model", tiny.save(tmp_path, "llama", layer_types=None))
    assert status == 2 and "dense model" in err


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


@pytest.fixture
def truncated(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "truncated")
    os.truncate(folder / "model.safetensors", 20000)
    return folder


@pytest.mark.parametrize("command", [*WRAPPED, "tune"])
def test_a_truncated_checkpoint_gets_one_line(command, truncated, capsys):
    port = ["--host", LOOPBACK, "--port", free_ports()] if command == "serve" else []
    status, _, err = run(capsys, command, "--model", truncated, *port)
    assert (status, err.count("\n")) == (2, 1) and "model.safetensors is cut short" in err


def test_the_server_ends_if_it_cannot_serve(checkpoint, tmp_path, capsys):
    with socket.create_server((LOOPBACK, 0)) as taken:
        options = ["--model", checkpoint, "--host", LOOPBACK, "--port", taken.getsockname()[1]]
        # The older server ignores the adapter.
        if not tiny.IS_OLD_MLX_LM:
            status, _, err = run(capsys, "serve", *options, "--adapter-path", tmp_path / "missing")
            assert status == 2 and "adapter path does not exist" in err.splitlines()[-1]
        status, _, err = run(capsys, "serve", *options)
        assert status == 2 and "in use" in err.splitlines()[-1]


def test_a_bad_count_of_threads_gets_one_line(checkpoint):
    environment = os.environ | {"MLX_MOE_THREADS": "0"}
    command = [*COMMAND, "generate", "--model", checkpoint]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1) and "THREADS" in ended.stderr


def test_a_dense_draft_runs_whole_and_patched(checkpoint, tmp_path, capsys):
    draft = tiny.save(tmp_path, "llama", layer_types=None)
    options = ["--model", checkpoint, "--draft-model", draft, "-p", "Hello", "-m", 6]
    status, out, err = run(capsys, "generate", "--expert-parallel", *options)
    assert status == 0 and patched_text(checkpoint, "Hello", 6) in out
    assert ("16 layers run on cpu: this is a dense model" in err) == (mx.default_device() == mx.cpu)


def test_ranks_wait_for_each_other_after_tuning(shardable, capsys, monkeypatch):
    events, all_sum = [], mx.distributed.all_sum
    monkeypatch.setattr(tuner, "winners_for", lambda _, layers, __: events.append("tune") or layers)
    monkeypatch.setattr("mlx_moe._models.patching.status", lambda _: Report("cpu"))
    monkeypatch.setattr(
        mx.distributed,
        "all_sum",
        lambda *a, **o: events.append(o.get("stream")) or all_sum(*a, **o),
    )
    monkeypatch.setattr("mlx_lm.chat.main", lambda: mlx_lm.chat.sharded_load(str(shardable)))
    assert run(capsys, "chat")[0] == 0 and events[-2:] == ["tune", mx.cpu]


@pytest.mark.long
@pytest.mark.parametrize("command", ["dwq", "gptq", "awq", "dynamic_quant"])
def test_quantizers(command, tmp_path, capsys, monkeypatch):
    """From bfloat16, which stock cannot run on a CPU."""
    source, batch = tmp_path / "source", tiny.tokens(8, 16)
    tiny.save(source, "deepseek_v2", quantized=False, dtype=mx.bfloat16, q_lora_rank=None)
    rows = [(row, 0) for row in batch.tolist()]
    # mlx-lm would download a data set.
    data = (rows, rows) if command == "dwq" else batch
    monkeypatch.setattr(f"mlx_lm.quant.{command}.load_data", lambda *_, **__: data)
    options = ["--bits", 8, "--group-size", 32]
    groups = ["--low-group-size", 32, "--high-group-size", 32]
    options = {
        "dynamic_quant": ["--low-bits", 6, "--high-bits", 8, "--target-bpw", 8, *groups],
        "gptq": [*options, "--fallback-bits", 8, "--fallback-group-size", 32],
        "awq": [*options, "--embed-bits", 8, "--n-grid", 2],
    }.get(command, options)
    monkeypatch.chdir(tmp_path)
    status, _, err = run(capsys, command, "--model", source, "--mlx-path", "result", *options)
    assert status == 0 and LINE in err, err
    model, whole = mlx_moe.load(tmp_path / "result")[0], mlx_moe.load(source)[0]
    assert "scales" in model.layers[1].mlp.switch_mlp.up_proj
    assert model.layers[1].self_attn.o_proj.bits >= 6
    assert mx.median(tiny.row_errors(model(batch), whole(batch))).item() < 0.1
