"""Every mlx-lm architecture with expert layers, patched beside stock."""

import os
import re
from collections import defaultdict
from pathlib import Path

import mlx.core as mx
import pytest

import mlx_moe
from mlx_moe._models import adapters, probe
from mlx_moe._models.layers import expert_layers
from mlx_moe._models.swap import class_name
from models import muse, tiny

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
STOCK_ROUTER = "Experts | stock"


@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_logits_are_stocks(name, monkeypatch):
    if name == "muse_spark" and not mx.metal.is_available():
        for function, stand_in in muse.STAND_INS.items():
            monkeypatch.setattr(f"mlx_lm.models.muse_spark.{function}", stand_in)
    model = tiny.build(name)
    batch = tiny.tokens(3, 13)

    def logits():
        alone = mx.concatenate([model(batch[row : row + 1, :1]) for row in range(3)])
        return alone, model(batch)

    try:
        mx.eval(stock := logits())
    except RuntimeError as error:
        if mx.cuda.is_available() and "No implementation" in str(error):
            pytest.skip(f"stock MLX cannot run this tiny model on CUDA: {error}")
        raise
    mlx_moe.patch(model, strict=True, tune=False)
    for got, expected in zip(logits(), stock, strict=True):
        # Muse Spark rounds to bfloat16 whatever its weights' type.
        tiny.assert_same_logits(got, expected, 2**-8 if name == "muse_spark" else 1e-4)
    mlx_moe.unpatch(model)
    assert mx.array_equal(model(batch), stock[1])


@pytest.mark.skipif(tiny.IS_OLD_MLX_LM, reason="the table is of the newest mlx-lm")
def test_the_manuals_table_is_what_patch_does():
    """With UPDATE_MANUAL=1 this writes the table."""
    rows, classes = defaultdict(list), set()
    for name in tiny.ARCHITECTURES:
        model = tiny.build(name)
        report = mlx_moe.patch(model, strict=True, tune=False)
        assert all(why.startswith("no adapter") for why in report.stock_routers.values()), name
        (style,) = set(report.fused.values()) or [None]
        rows[f"Experts, router, sum | {style}" if style else STOCK_ROUTER].append(f"`{name}`")
        classes |= set(map(class_name, model.modules()))
    assert classes >= {*adapters.STYLES, *adapters.BLOCKS, *adapters.PAIRS}

    lines = [f"| {kind} | {', '.join(rows[kind])} |\n" for kind in sorted(rows, reverse=True)]
    pattern = re.compile(r"(?<=\| Architectures \|\n\|---\|---\|---\|\n)(\|.*\n)*")
    if os.environ.get("UPDATE_MANUAL"):
        MANUAL.write_text(pattern.sub("".join(lines), MANUAL.read_text()))
    assert pattern.search(MANUAL.read_text())[0] == "".join(lines)


def _routing_files():
    return sorted({name.partition(".")[0] for name in adapters.STYLES} & {*tiny.ARCHITECTURES})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"norm_topk_prob": False, "n_group": 1, "topk_group": 1, "topk_method": "noaux_tc"},
        dict.fromkeys(
            ["num_experts_per_tok", "moe_k", "moe_topk", "moe_top_k", "top_k_experts"], 1
        ),
    ],
    ids=["groups", "plain", "top1"],
)
@pytest.mark.parametrize("name", _routing_files())
def test_adapters_choose_stocks_experts_on_tied_bfloat16_logits(name, changes):
    if name == "bailing_moe_v3" and "n_group" in changes:
        changes = {"norm_topk_prob": False}  # Stock cannot run it without groups.
    if name == "bailing_moe" and "moe_topk" in changes:
        pytest.skip("stock's compiled sum crashes on top-1 once it has been traced for another k")
    model = tiny.build(name, mx.bfloat16, quantized=False, **changes)
    layer = expert_layers(model)[-1]
    site = layer.site
    # Repeating a few experts' rows makes their logits tie for every token.
    repeated = mx.array([0, 1, 1, 0, 2, 3, 0, 2, 0, 1, 1, 0, 4, 4, 3, 5])
    for module in site.router.modules():
        for key, value in module.items():
            if isinstance(value, mx.array) and value.ndim < 3 and value.shape[0] == 16:
                module[key] = value[repeated] if "switch" not in class_name(module) else value
    tiny.quantize(layer.module)
    x = mx.random.normal((200, 64) if name == "deepseek_v41" else (2, 100, 64), mx.bfloat16)
    chosen = []

    def record(rows, ids):
        chosen.append(mx.sort(ids).flatten().tolist())
        return mx.repeat(rows[..., None, :], ids.shape[-1], -2)

    def run():
        site.block[site.layout.experts] = record
        y = site(x)
        site.block[site.layout.experts] = layer.module
        return y

    stock = run()
    assert layer.path in mlx_moe.patch(model, tune=False).fused
    patched = run()
    assert chosen[0] == chosen[1]
    assert mx.median(tiny.row_errors(patched, stock)).item() < 0.02


@pytest.mark.parametrize(
    ("name", "experts", "top_k", "groups"),
    [
        ("mixtral", 8, 2, (1, 1)),
        ("gpt_oss", 128, 4, (1, 1)),
        ("gemma4_text", 128, 8, (1, 1)),
        ("qwen2_moe", 60, 4, (1, 1)),
        ("qwen3_moe", 128, 8, (1, 1)),
        ("qwen3_next", 256, 8, (1, 1)),
        ("qwen3_next", 512, 10, (1, 1)),
        ("deepseek_v2", 160, 6, (8, 3)),
        ("deepseek_v3", 256, 8, (8, 4)),
        ("deepseek_v3", 384, 8, (1, 1)),
        ("deepseek_v41", 384, 6, (1, 1)),
        ("glm4_moe", 160, 8, (1, 1)),
        ("minimax", 256, 8, (1, 1)),
        ("nemotron_h", 512, 22, (1, 1)),
    ],
)
def test_the_check_passes_at_the_sizes_of_real_routers(name, experts, top_k, groups):
    if name not in tiny.ARCHITECTURES:
        pytest.skip("this mlx-lm does not have it")
    changes = dict.fromkeys(["num_experts", "n_routed_experts", "num_local_experts"], experts)
    changes |= dict.fromkeys(["num_experts_per_tok", "top_k_experts"], top_k)
    changes |= {"n_group": groups[0], "topk_group": groups[1]}
    layer = expert_layers(tiny.lazy(name, **changes))[-1]
    assert probe.verdict(layer.site, 64).difference is None
