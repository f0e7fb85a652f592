import json

import mlx.core as mx
import pytest

import mlx_moe
from mlx_moe._bench import layers
from mlx_moe.cli import main


@pytest.fixture(autouse=True)
def small_model(monkeypatch):
    monkeypatch.setitem(layers.MODELS, "qwen3-30b", layers.Model(8, 2, 128, 64))


def test_json_has_the_machine_and_every_engine(capsys):
    assert main(["compare", "--json", "--tokens", "3"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["machine"]["mlx"] == mx.__version__ and report["machine"]["os"]
    assert [row["engine"] for row in report["results"]] == [*mlx_moe.engines(), "stock MLX"]
    assert all(0 < row["error"] < 0.03 and row["seconds"] > 0 for row in report["results"])


@pytest.mark.parametrize("factor", [1.1, mx.nan])
def test_a_wrong_engine_fails_the_command(capsys, monkeypatch, factor):
    right = layers.Layer.ours
    monkeypatch.setattr(layers.Layer, "ours", lambda *arguments: right(*arguments) * factor)
    assert main(["compare", "--tokens", "2", "--engine", "cpu"]) == 1
    output = capsys.readouterr()
    assert "WRONG" in output.out and "wrong results from cpu" in output.err


def test_a_kernel_that_fails_is_reported_in_its_row(capsys, monkeypatch):
    right = layers.Layer.ours

    def ours(*arguments):
        if mlx_moe._engines.current()[0].name == "cpu":
            raise RuntimeError("it does not compile\nline 3")
        return right(*arguments)

    monkeypatch.setattr(layers.Layer, "ours", ours)
    command = ["compare", "--tokens", "2", "--engine", "cpu", "--engine", "stock"]
    assert main([*command, "--json"]) == 1
    output = capsys.readouterr()
    failed, *others = json.loads(output.out)["results"]
    assert (failed["failure"], failed["seconds"]) == ("it does not compile\nline 3", None)
    assert [row["failure"] for row in others if row["difference"] < 0.03] == [None, None]
    assert output.err == "mlx-moe: no result from cpu\n"
    assert main(command) == 1 and "FAILED: it does not compile\n" in capsys.readouterr().out


def test_a_missing_engine_is_one_line(capsys):
    assert main(["compare", "--engine", "abacus"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "'abacus' is not available" in line
