"""One rank of a distributed test: given JOB CHECKPOINT FOLDER, it writes FOLDER/RANK.json."""

import json
import sys
from pathlib import Path

import mlx.core as mx
import mlx_lm
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.utils import save_model

import mlx_moe
from mlx_moe._models.layers import expert_layers
from mlx_moe._tuning import machine
from models import tiny

# The ring back end works on the CPU, and float32 is exact there.
mx.set_default_device(mx.cpu)
GROUP = mx.distributed.init(strict=True)
BATCH = mx.random.randint(0, tiny.VOCABULARY, (2, 13), key=mx.random.key(0))


def bytes_of(*modules):
    return sum(array.nbytes for m in modules for _, array in tree_flatten(m.parameters()))


def error(got, expected):
    return tiny.row_errors(got, expected).max().item()


def refusal(action):
    try:
        action()
    except ValueError as refused:
        return str(refused)
    return ""


def memory(checkpoint, folder):
    model, _ = mlx_moe.load_expert_parallel(checkpoint)
    mx.eval(model(BATCH[:1, :1]))
    peak = mx.get_peak_memory()
    logits = model(BATCH)
    mx.eval(logits)
    whole = mlx_lm.load(checkpoint)[0]
    mlx_moe.patch(whole)
    experts = bytes_of(*(layer.module for layer in expert_layers(whole)))
    errors = tiny.row_errors(logits, whole(BATCH))
    return {
        "peak share": (peak - (bytes_of(whole) - experts)) / experts,
        "median error": mx.median(errors).item(),
        "worst error": errors.max().item(),
    }


def compare_with_whole(checkpoint, folder):
    model, whole = mlx_moe.load_expert_parallel(checkpoint)[0], mlx_lm.load(checkpoint)[0]
    results = {
        "experts": len(expert_layers(model)[0].module._share.experts),
        "errors": [error(model(batch), whole(batch)) for batch in (BATCH, BATCH[:1, :1])],
        "refusals": [
            refusal(lambda: save_model(folder / "saved", model)),
            refusal(lambda: model.save_weights(str(folder / "saved.safetensors"))),
            refusal(lambda: mlx_moe.unpatch(model)),
        ],
    }
    save_model(folder / f"whole{GROUP.rank()}", whole)
    for strict in (False, True):
        whole.apply(lambda a: 1.1 * a if mx.issubdtype(a.dtype, mx.floating) else a)
        model.load_weights(tree_flatten(whole.parameters()), strict=strict)
        results["errors"].append(error(model(BATCH), whole(BATCH)))
    for each in (model, whole):
        mx.random.seed(0)
        tiny.add_lora(each)
    gradients = (tiny.gradients(m, BATCH) for m in (model, whole))
    results["gradient error"] = None if tiny.IS_OLD_MLX_LM else tiny.gradient_error(*gradients)
    for each in (model, whole):
        fused = [(path, m.fuse()) for path, m in each.named_modules() if hasattr(m, "fuse")]
        each.update_modules(tree_unflatten(fused))
    results["errors"].append(error(model(BATCH), whole(BATCH)))
    if GROUP.rank() == 0:
        # This would hang if tuning waited for the other ranks.
        machine.require_quiet = lambda: None
        mlx_moe.patch(model, tune=True)
    return results


def expert_parallel(checkpoints, folder):
    return {path.name: compare_with_whole(path, folder) for path in sorted(checkpoints.iterdir())}


def published(checkpoints, folder):
    errors = []
    for path in sorted(checkpoints.glob("*/packed")):
        models = [load(path)[0] for load in (mlx_moe.load_expert_parallel, mlx_moe.load)]
        errors.append(error(*(model(BATCH) for model in models)))
        for model in models:
            mx.random.seed(0)
            tiny.add_lora(model)
        errors.append(tiny.gradient_error(*(tiny.gradients(model, BATCH) for model in models)))
    return errors


def adapters(checkpoint, folder):
    def logits(load, kind):
        return load(checkpoint, adapter_path=folder / kind)[0](BATCH)

    loads = (mlx_moe.load_expert_parallel, mlx_lm.load)
    return [error(*(logits(load, kind) for load in loads)) for kind in ("lora", "full")]


def sharding(checkpoint, folder):
    errors = []
    for name in (
        "glm4_moe" if tiny.IS_OLD_MLX_LM else "qwen3_moe",
        "deepseek_v3",
        "gpt_oss",
        "minimax",
    ):
        for patches_first in (True, False):
            mx.random.seed(0)
            model = tiny.build(name)
            stock = model(BATCH)
            mx.eval(stock)
            if patches_first:
                mlx_moe.patch(model)
            model.shard(GROUP)
            report = mlx_moe.status(model) if patches_first else mlx_moe.patch(model)
            assert len(report.fused) == 2, report
            errors.append(error(model(BATCH), stock))
    return errors


def main():
    job, checkpoint, folder = globals()[sys.argv[1]], *map(Path, sys.argv[2:])
    (folder / f"{GROUP.rank()}.json").write_text(json.dumps(job(checkpoint, folder)))
