"""Whole models whose experts stay on disk."""

import copy
import gc
import json
import re
import shutil
import sys

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from mlx.utils import tree_flatten
from mlx_lm.generate import batch_generate, generate_step
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import quantize_model, save_config, save_model

import mlx_moe
from mlx_moe._checkpoints.hook import installed
from mlx_moe._models.layers import expert_layers
from mlx_moe._streaming import memory
from mlx_moe._tuning import cache as tuning_cache
from mlx_moe._tuning import tuner
from mlx_moe.cli import main
from models import layouts, muse, tiny
from models.processes import COMMAND, on_ranks, output_of, served_answer

LAST_LINE = r"mlx_moe: expert cache of [\d.]+ kB: [\d.]+% hits, [\d.]+ [kM]B read\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("streamed"), dtype=mx.bfloat16)


@pytest.fixture
def no_tokenizer(monkeypatch):
    """transformers would not take some of the tiny configs."""
    monkeypatch.setattr("mlx_lm.utils.load_tokenizer", lambda *_, **__: None)


def least(folder, **options):
    with pytest.raises(ValueError, match="needs to be at least") as refused:
        mlx_moe.load(folder, expert_memory=0, **options)
    return int(re.search(r"at least (\d+)", str(refused.value))[1])


def expert_bytes(model):
    leaves = [leaf.parameters() for layer in expert_layers(model) for leaf in layer.leaves]
    return sum(array.nbytes for _, array in tree_flatten(leaves))


def logits(model, steps=2):
    """Of a prompt, and then of each token that follows."""
    cache, tokens, found = make_prompt_cache(model), layouts.batch()[:1], []
    for _ in range(1 + steps):
        found.append(model(tokens, cache=cache))
        tokens = found[-1][:, -1:].argmax(-1)
    joined = mx.concatenate(found, axis=1)
    assert mx.isfinite(joined).all()
    return bytes(joined)


def assert_exact(folder, shares=(0, 0.6, 1), **options):
    resident = mlx_moe.load(folder, expert_memory=None, **options)[0]
    expected, smallest = logits(resident), least(folder, **options)
    for budget in (max(smallest, int(share * expert_bytes(resident))) for share in shares):
        model = mlx_moe.load(folder, expert_memory=budget, **options)[0]
        assert mlx_moe.status(model).cache.bytes_read == 0
        assert logits(model) == expected
        cache = mlx_moe.status(model).cache
        assert cache.misses and cache.bytes_read and 0 < cache.resident_bytes <= budget
        assert cache.budget == budget and mlx_moe.status(resident).cache is None


@pytest.mark.long_if_simulated
def test_logits_at_the_least_a_middling_and_a_full_budget(engine, folder, no_tokenizer):
    if engine.name != "stock":
        return assert_exact(folder)
    with pytest.raises(ValueError, match="this is stock MLX"):
        mlx_moe.load(folder, expert_memory="1M")


@pytest.mark.long
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_every_architecture(name, tmp_path, monkeypatch, no_tokenizer):
    if name == "prism_hadamard_qwen35":
        pytest.skip("mlx-lm loads it only in a packing that the tiny checkpoints do not have")
    if name == "muse_spark" and not mx.metal.is_available():
        for function, stand_in in muse.STAND_INS.items():
            monkeypatch.setattr(f"mlx_lm.models.muse_spark.{function}", stand_in)
    assert_exact(tiny.save(tmp_path, name), shares=[0])


REARRANGED = ("awq", "gptq", "int8 bytes")
QUICK = ("fp8", "modelopt", "int4", "awq")


@pytest.mark.parametrize(
    "layout",
    [pytest.param(n, marks=[] if n in QUICK else pytest.mark.long) for n in layouts.LAYOUTS],
)
def test_publishers_layouts(layout, tmp_path, no_tokenizer):
    plain = layouts.plain(tmp_path / "plain", "qwen3_moe", num_experts=8)
    packed = layouts.quantized(plain, tmp_path, layout)[0]
    if layout.startswith(REARRANGED):
        with pytest.raises(ValueError, match=r"rearranged as it loads.*mlx-moe convert"):
            mlx_moe.load(packed, expert_memory="1M")
        model, _, config = mlx_moe.load(packed, return_config=True)
        save_model(packed := tmp_path / "converted", model)
        save_config(config, packed / "config.json")
    assert_exact(packed, shares=[0])


@pytest.mark.parametrize("name", ["granitemoe", "mixtral"])
def test_unquantized_experts_that_are_split_or_stacked_as_they_load(name, tmp_path, no_tokenizer):
    assert_exact(layouts.plain(tmp_path, name), shares=[0])


def test_mixed_bit_widths(tmp_path, no_tokenizer):
    def widths(path, *_):
        return {"group_size": 32, "bits": 8 if ".0.mlp.switch_mlp.down" in path else 3}

    model, config = tiny.build(quantized=False), tiny.config_of("qwen3_moe")
    model, config = quantize_model(model, config, 32, 4, quant_predicate=widths)
    save_model(tmp_path, model)
    save_config(config, tmp_path / "config.json")
    assert len({layer.leaves[-1].bits for layer in expert_layers(model)}) == 2
    assert_exact(tmp_path)


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_adapters(kind, folder, tmp_path, no_tokenizer):
    tiny.save_adapter(mlx_lm.load(folder)[0], tmp_path, kind)
    assert_exact(folder, shares=[0, 1], adapter_path=str(tmp_path))


def test_batches_drafts_and_copies(folder):
    def results(budget):
        model, tokenizer = mlx_moe.load(folder, expert_memory=budget)
        prompts = [[5, 6, 7, 8, 9], [10, 11], [12] * 20]
        draft = {"draft_model": copy.deepcopy(model), "num_draft_tokens": 3}
        return [
            *batch_generate(model, tokenizer, prompts, max_tokens=5).texts,
            mlx_lm.generate(model, tokenizer, "Hello", max_tokens=8, **draft),
        ]

    assert results(least(folder)) == results(None)


def test_start_up_and_generation_stay_within_the_budget(tmp_path, no_tokenizer):
    folder = tiny.save(tmp_path, quantized=False, moe_intermediate_size=1024)
    budget = least(folder)
    gc.collect()
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model = mlx_moe.load(folder, expert_memory=budget)[0]
    list(generate_step(mx.arange(8), model, max_tokens=4))
    assert expert_bytes(model) > 5 * budget
    assert budget < mx.get_peak_memory() - before < 1.5 * budget
    del model
    gc.collect()
    mx.synchronize()
    assert mx.get_active_memory() - before < budget / 2


def test_auto_streams_only_what_does_not_fit(folder, monkeypatch, capsys, no_tokenizer):
    resident = mlx_moe.load(folder)[0]
    assert mlx_moe.status(resident).cache is None and not capsys.readouterr().err
    size = sum(array.nbytes for _, array in tree_flatten(resident.parameters()))
    monkeypatch.setattr(memory, "room", lambda: size - 1)
    model = mlx_moe.load(folder)[0]
    (line,) = capsys.readouterr().err.splitlines()
    assert "so the experts stay on disk" in line
    assert least(folder) < mlx_moe.status(model).cache.budget < 0.7 * expert_bytes(model)
    assert logits(model) == logits(resident)
    for options in ({"expert_memory": None}, {"lazy": True}):
        assert mlx_moe.status(mlx_moe.load(folder, **options)[0]).cache is None


def test_install_reaches_mlx_lms_loaders(folder, no_tokenizer):
    with installed("100 kB"):
        models = [mlx_lm.load(folder), mlx_lm.utils.load_model(folder), mlx_moe.load(folder)]
        with pytest.raises(ValueError, match="--expert-parallel"):
            mlx_lm.utils.sharded_load(folder)
    assert [mlx_moe.status(model).cache.budget for model, _ in models] == [100_000] * 3
    assert "expert cache of 100.0 kB" in str(mlx_moe.status(models[0][0]))
    with pytest.raises(ValueError, match="expert_memory is 'lots'"):
        mlx_moe.install("lots")


def test_cached_winners_are_used_but_nothing_is_timed(folder, no_tokenizer):
    model = mlx_moe.load(folder, expert_memory="100k")[0]
    with pytest.raises(ValueError, match="mlx-moe tune"):
        mlx_moe.patch(model, tune=True)
    problem = tuner.problems(model, expert_layers(model))[0]
    for winner, count in ((problem.space.default, 2), ("stock", 0)):
        tuning_cache.write(problem.name, {1: winner})
        assert len(mlx_moe.patch(model).tuned) == count
        assert logits(model)


def test_what_cannot_work_is_refused_and_changes_nothing(folder, tmp_path, no_tokenizer):
    model = mlx_moe.load(folder, expert_memory=least(folder))[0]
    expected, kept = logits(model), tmp_path / "model.safetensors"
    kept.write_text("kept")
    for action in (
        lambda: mlx_moe.unpatch(model),
        lambda: save_model(tmp_path, model, donate_model=True),
        lambda: model.save_weights(str(kept)),
        lambda: nn.value_and_grad(model, lambda: model(layouts.batch()).sum())(),
    ):
        with pytest.raises(ValueError, match="expert_memory=None"):
            action()
    assert list(tmp_path.iterdir()) == [kept] and kept.read_text() == "kept"
    assert logits(model) == expected


def test_training_an_adapter_is_refused(folder, no_tokenizer):
    model = mlx_moe.load(folder, expert_memory=least(folder))[0]
    tiny.add_lora(model)
    with pytest.raises(ValueError, match="expert_memory=None"):
        tiny.gradients(model, layouts.batch())


def test_generation_goes_on_once_a_file_is_back(folder, tmp_path):
    own = shutil.copytree(folder, tmp_path / "model")
    model, tokenizer = mlx_moe.load(own, expert_memory=least(folder))
    expected = mlx_lm.generate(model, tokenizer, "Hello", max_tokens=6)
    steps = generate_step(mx.arange(4), model)
    next(steps)
    (own / "model.safetensors").write_bytes(b"")
    with pytest.raises(RuntimeError, match=r"model\.safetensors: it has been cut short"):
        list(steps)
    shutil.copy(folder / "model.safetensors", own)
    assert mlx_lm.generate(model, tokenizer, "Hello", max_tokens=6) == expected


def run(capsys, *argv):
    return main(list(map(str, argv))), *capsys.readouterr()


def test_commands_with_a_prompt_cache(folder, tmp_path, capsys):
    texts, saved = [], tmp_path / "prompt.safetensors"
    for budget in ("none", least(folder)):
        common = ["--model", folder, "--expert-memory", budget]
        run(capsys, "cache_prompt", *common, "--prompt", "Hello", "--prompt-cache-file", saved)
        asked = ["-p", "there", "-m", 6, "--prompt-cache-file", saved, "--verbose", "false"]
        status, out, err = run(capsys, "generate", *common, *asked)
        assert status == 0 and bool(re.search(LAST_LINE + "$", err)) == (budget != "none")
        texts.append(out)
    assert texts[0] == texts[1] and texts[0].strip()


def test_commands_refuse_in_one_line(folder, dataset, tmp_path, capsys):
    made = tmp_path / "made"
    training = ["lora", "--train", "--data", dataset, "--adapter-path", made]
    for argv, budget, why in (
        (["generate"], "8 bananas", "expert_memory is '8 bananas'"),
        (["generate"], "1k", f"at least {least(folder)}"),
        (["fuse", "--save-path", made], "1M", "cannot be trained or saved"),
        (training, "1M", "cannot be trained or saved"),
    ):
        status, _, err = run(capsys, *argv, "--model", folder, "--expert-memory", budget)
        assert status == 2 and why in err.splitlines()[-1] and not made.exists()


@pytest.mark.long
def test_serve_and_run(folder, tmp_path):
    model, tokenizer = mlx_moe.load(folder)
    expected = mlx_lm.generate(model, tokenizer, "Hello", max_tokens=6)
    flag = ["--expert-memory", least(folder)]
    assert (
        served_answer([*COMMAND, "serve", "--model", folder, *flag], tmp_path, "Hello", 6)[0]
        == expected
    )
    program = ["-m", "mlx_lm", "generate", "--model", folder, "-p", "Hello", "-m", 6]
    output = output_of([*COMMAND, "run", *flag, *program], tmp_path)
    assert expected in output and re.search(LAST_LINE, output)


RANK = """
import json, sys, mlx.core as mx, mlx_moe
mx.set_default_device(mx.cpu)
folder, out, *budgets = sys.argv[1:]
models = [mlx_moe.load_expert_parallel(folder, expert_memory=b)[0] for b in ("none", *budgets)]
batches = [mx.arange(26).reshape(2, 13), mx.array([[3]])]
logits = [[bytes(model(batch)) for batch in batches] for model in models]
results = [[own == logits[0] for own in logits], mlx_moe.status(models[-1]).cache.bytes_read]
open(f"{out}/{mx.distributed.init().rank()}.json", "w").write(json.dumps(results))
"""


@pytest.mark.long
def test_each_rank_streams_only_its_share(folder, tmp_path):
    (script := tmp_path / "rank.py").write_text(RANK)
    command = [sys.executable, script, folder, tmp_path, least(folder), "1G"]
    log = output_of(on_ranks(2, command), tmp_path)
    half = expert_bytes(mlx_moe.load(folder)[0]) // 2
    for file in (tmp_path / f"{rank}.json" for rank in range(2)):
        assert file.exists(), log
        assert json.loads(file.read_text()) == [[True] * 3, half]
