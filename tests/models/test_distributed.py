"""Expert parallelism and mlx-lm's sharding, on real processes."""

import re

import mlx.core as mx
import mlx_lm
import pytest

import mlx_moe
from mlx_moe._checkpoints.parallel import share_of
from models import layouts, tiny
from models.processes import COMMAND, on_ranks, output_of, rank_results, served_answer


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    tiny.save(folder / "shared_experts", "deepseek_v3")
    tiny.save(folder / "biases", "gpt_oss", num_local_experts=7)
    tiny.save(folder / "stock_router", "phimoe", num_local_experts=2, num_experts_per_tok=2)
    tiny.save(folder / "unquantized", "mixtral", quantized=False, num_local_experts=5)
    # As Mixtral was published: one tensor for each expert, which mlx-lm stacks.
    file = folder / "unquantized" / "model.safetensors"
    weights = mx.load(str(file))
    for name in [name for name in weights if "switch_mlp" in name]:
        block, projection = name.removesuffix(".weight").split(".switch_mlp.")
        old = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[projection]
        for expert, matrix in enumerate(weights.pop(name)):
            weights[f"{block}.experts.{expert}.{old}.weight"] = matrix
    mx.eval(weights)
    mx.save_safetensors(str(file), weights)
    return folder


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.long)])
def test_ranks_give_the_logits_and_gradients_of_one(ranks, checkpoints, tmp_path):
    results = rank_results(ranks, "expert_parallel", checkpoints, tmp_path)
    counts = {"shared_experts": 16, "biases": 7, "stock_router": 2, "unquantized": 5}
    for name, count in counts.items():
        shares = [result[name]["experts"] for result in results]
        assert sum(shares) == count and max(shares) - min(shares) <= 1
        for result in results:
            assert max(result[name]["errors"]) < 1e-4
            assert tiny.IS_OLD_MLX_LM or result[name]["gradient error"] < 1e-3
            assert all("only its share" in refusal for refusal in result[name]["refusals"])
    assert not list(tmp_path.glob("saved*/*")) and not (tmp_path / "saved.safetensors").exists()


def test_any_count_splits_over_any_ranks():
    for experts in range(1, 20):
        for ranks in range(1, 24):
            shares = [share_of(experts, rank, ranks) for rank in range(ranks)]
            assert [expert for share in shares for expert in share] == list(range(experts))


@pytest.mark.long
def test_a_rank_never_holds_more_than_its_share(tmp_path):
    folder = tiny.save(tmp_path / "model", moe_intermediate_size=8192)
    for result in rank_results(2, "memory", folder, tmp_path):
        assert 0.5 <= result["peak share"] < 0.55 and result["worst error"] < 1e-4


@pytest.mark.long
def test_an_adapter_is_split_with_its_experts(checkpoint, tmp_path):
    for kind in ("lora", "full"):
        tiny.save_adapter(mlx_lm.load(checkpoint)[0], tmp_path / kind, kind)
    for errors in rank_results(2, "adapters", checkpoint, tmp_path):
        assert len(errors) == 2 and max(errors) < 1e-4


@pytest.mark.long
def test_a_publishers_checkpoint_is_split(tmp_path):
    source = layouts.plain(tmp_path / "plain", "qwen3_moe", num_experts=5)
    for layout in ("fp8", "modelopt", "awq"):
        layouts.quantized(source, tmp_path / layout, layout)
    for errors in rank_results(2, "published", tmp_path, tmp_path):
        assert len(errors) == 6 and max(errors) < 1e-3


@pytest.mark.long
def test_mlx_lms_sharding_before_and_after_patch(tmp_path):
    for errors in rank_results(2, "sharding", tmp_path, tmp_path):
        assert len(errors) == 8 and max(errors) < 1e-4


def test_one_rank_is_an_ordinary_patched_model(checkpoint, tmp_path):
    model, _ = mlx_moe.load_expert_parallel(checkpoint)
    assert len(mlx_moe.status(model).fused) == 2
    model.save_weights(str(tmp_path / "whole.safetensors"))
    with pytest.raises(FileNotFoundError, match="has no config"):
        mlx_moe.load_expert_parallel(tmp_path)


needs_ring_collectives = pytest.mark.skipif(
    mx.default_device() == mx.gpu and not mx.metal.is_available(),
    reason="the commands run on the GPU, and under CUDA ranks need a GPU each",
)


def greedy_text(checkpoint, prompt, tokens):
    return mlx_lm.generate(*mlx_lm.load(checkpoint), prompt, max_tokens=tokens)


@needs_ring_collectives
@pytest.mark.long
def test_generate_on_two_ranks(checkpoint, tmp_path):
    command = [*COMMAND, "generate", "--expert-parallel", "--model", checkpoint]
    log = output_of(on_ranks(2, [*command, "--prompt", "Hello", "-m", 6]), tmp_path)
    assert log.count("over 2 ranks") == log.count("Generation: 6 tokens") == 1, log
    # The launcher may put the line from stderr in the middle of the text.
    assert greedy_text(checkpoint, "Hello", 6) in re.sub("mlx_moe:.*ranks\\s*?\\n", "", log)


@needs_ring_collectives
@pytest.mark.long
def test_serve_on_two_ranks(checkpoint, tmp_path):
    command = on_ranks(2, [*COMMAND, "serve", "--expert-parallel", "--model", checkpoint])
    answer, log = served_answer(command, tmp_path, "Hello", 6)
    assert answer == greedy_text(checkpoint, "Hello", 6) and "over 2 ranks" in log


@needs_ring_collectives
@pytest.mark.long
def test_lora_on_two_ranks_trains_what_one_would(checkpoint, dataset, tmp_path):
    def lora(ranks, folder, *options):
        command = [*COMMAND, "lora", "--model", checkpoint, "--test", "--data", dataset, *options]
        command += ["--batch-size", 1, "--num-layers", 2, "--optimizer", "sgd"]
        command += ["--adapter-path", tmp_path / folder]
        log = output_of(
            on_ranks(2, [*command, "--expert-parallel"]) if ranks > 1 else command, tmp_path
        )
        assert "Test loss" in log, log
        adapter = mx.load(str(tmp_path / folder / "adapters.safetensors"))
        mx.eval(adapter)
        return re.search(r"Test loss \S+", log)[0], adapter

    loss, one = lora(1, "one", "--train", "--iters", 3)
    assert sum("switch_mlp" in name for name in one) == 12
    assert tiny.gradient_error(lora(2, "two", "--train", "--iters", 3)[1], one) < 1e-3
    resume = ["--resume-adapter-file", tmp_path / "one" / "adapters.safetensors"]
    resumed = lora(2, "one", "--train", "--iters", 1, "--learning-rate", 0, *resume)
    assert resumed[0] == lora(2, "one")[0] == loss and tiny.gradient_error(resumed[1], one) == 0


@needs_ring_collectives
@pytest.mark.long
def test_fully_trained_experts_are_tested_but_never_dropped(checkpoint, dataset, tmp_path):
    tiny.save_adapter(mlx_lm.load(checkpoint)[0], tmp_path / "full", "full")
    file = tmp_path / "full" / "adapters.safetensors"
    saved = file.read_bytes()
    command = [*COMMAND, "lora", "--model", checkpoint, "--data", dataset, "--batch-size", 1]
    command += ["--adapter-path", file.parent, "--test"]
    logs = [output_of(c, tmp_path) for c in (command, on_ranks(2, [*command, "--expert-parallel"]))]
    losses = [re.findall(r"Test loss \S+", log) for log in logs]
    assert losses[0] == losses[1] != [], logs
    command += ["--train", "--fine-tune-type", "full", "--resume-adapter-file", file]
    log = output_of(on_ranks(2, [*command, "--expert-parallel"]), tmp_path)
    assert "Resume it on one rank" in log and file.read_bytes() == saved
