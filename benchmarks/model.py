"""A whole model, patched beside stock: prompt speed, generation speed, a LoRA step, peak memory.

    python benchmarks/model.py PATH_OR_HUB_NAME
    python benchmarks/model.py qwen3-30b --layers 8    # random weights: no download, no tokenizer

Exits non-zero if the patched model's logits are not stock's.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import mlx_lm
from mlx_lm.generate import generate_step
from mlx_lm.models import qwen3_moe
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlx_moe

RANDOM_MODEL = "qwen3-30b"
PHASES = ("logits", "prompt", "generation", "lora")
# Rounding to bfloat16 alone gives about 2%.
LOGIT_TOLERANCE = 0.05
TEXT = (
    "A mixture of experts sends each token to a few small networks out of many. The model can then"
    " hold far more weights than it reads for any one token, so that it is both large and quick. "
)

# Does the work once, and returns the seconds that count.
Work = Callable[[], float]


def random_qwen3(layers: int, experts: int, vocabulary: int) -> Any:
    """Qwen3-30B-A3B at 4 bits. MLX is lazy, so the unquantized weights never exist."""
    config = dict(
        model_type="qwen3_moe",
        num_hidden_layers=layers,
        num_experts=experts,
        vocab_size=vocabulary,
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_experts_per_tok=8,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        decoder_sparse_step=1,
        mlp_only_layers=[],
        norm_topk_prob=True,
        rms_norm_eps=1e-6,
        rope_theta=1e6,
        max_position_embeddings=40960,
        tie_word_embeddings=False,
    )
    model = qwen3_moe.Model(qwen3_moe.ModelArgs.from_dict(config))
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, group_size=64, bits=4)
    for path, module in model.named_modules():
        if "scales" in module:
            *lines, words = module.weight.shape
            halves = mx.random.randint(0, 2**16, (*lines, 2 * words), mx.uint16)
            # Uniform 4-bit codes have a mean of 7.5 and a deviation of 4.6.
            size = (1 if "embed" in path else (8 * words) ** -0.5) / 4.6
            scales = mx.random.uniform(0.5 * size, 1.5 * size, module.scales.shape)
            module.weight = halves.view(mx.uint32)
            module.scales, module.biases = ((scales * f).astype(mx.bfloat16) for f in (1, -7.5))
            mx.eval(module.parameters())
    mx.eval(model.parameters())
    return model.eval()


def timed(compute: Callable[[], Any]) -> float:
    start = time.perf_counter()
    mx.eval(compute())
    return time.perf_counter() - start


def prompt(model: Any, tokens: mx.array) -> Work:
    """As mlx-lm does it, only the cache is evaluated."""

    def fill_cache() -> Any:
        cache = make_prompt_cache(model)
        model(tokens[None], cache=cache)
        return [layer.state for layer in cache]

    return lambda: timed(fill_cache)


def generation(model: Any, tokens: mx.array, count: int) -> Work:
    def work() -> float:
        # The first two tokens include the start of the pipeline.
        times = [
            time.perf_counter() for _ in generate_step(tokens[:1], model, max_tokens=count + 2)
        ]
        mx.synchronize()
        return times[-1] - times[1]

    return work


def lora_step(model: Any, tokens: mx.array) -> Work:
    def loss() -> Any:
        logits = model(tokens[None, :-1]).astype(mx.float32)
        return nn.losses.cross_entropy(logits, tokens[None, 1:], reduction="mean")

    optimizer = optimizers.Adam(1e-5)
    optimizer.init(model.trainable_parameters())
    mx.eval(optimizer.state)

    def step() -> Any:
        value, gradients = nn.value_and_grad(model, loss)()
        optimizer.update(model, gradients)
        return value, model.trainable_parameters(), optimizer.state

    return lambda: timed(step)


@dataclass
class Measurement:
    seconds: float
    peak: int


def measure(work: Work, repeats: int) -> Measurement:
    """The median after a warm-up, unless the warm-up is so slow on a CPU that it has to do."""
    gc.collect()
    mx.synchronize()
    mx.reset_peak_memory()
    times = [work()]
    if mx.default_device() == mx.gpu or times[0] < 2:
        times = [work() for _ in range(repeats)]
    return Measurement(statistics.median(times), mx.get_peak_memory())


def both(model: Any, run: Callable[[], Any]) -> tuple[Any, Any]:
    mlx_moe.unpatch(model)
    stock = run()
    mlx_moe.patch(model)
    return stock, run()


def compare(model: Any, name: str, work: Work, repeats: int, tokens: int | None) -> None:
    stock, patched = both(model, lambda: measure(work, repeats))
    speeds = [tokens / m.seconds if tokens else m.seconds * 1e3 for m in (stock, patched)]
    print(
        f"{name:<36}{speeds[0]:>10.1f}{speeds[1]:>10.1f}{stock.seconds / patched.seconds:>9.2f}x"
        f"{stock.peak / 1e6:>13.1f}{patched.peak / 1e6:>15.1f}"
    )


def logits_agree(model: Any, tokens: mx.array) -> bool:
    def logits() -> mx.array:
        result: mx.array = model(tokens[None])[0].astype(mx.float32)
        mx.eval(result)
        return result

    stock, patched = both(model, logits)
    errors = mx.linalg.norm(patched - stock, axis=-1) / mx.linalg.norm(stock, axis=-1)
    error = float(mx.median(errors))
    same = stock.argmax(-1) == patched.argmax(-1)
    print(
        f"logits: the median position is {error:.1%} from stock's; the next token is the same at"
        f" {same.sum().item()} of {tokens.size} positions"
    )
    return error <= LOGIT_TOLERANCE


def parser() -> argparse.ArgumentParser:
    on_gpu = mx.default_device() == mx.gpu
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    made.add_argument("model", help=f"a quantized model, or {RANDOM_MODEL} for random weights")
    made.add_argument("--phases", nargs="+", choices=PHASES, default=PHASES)
    made.add_argument("--prompt", type=int, default=512 if on_gpu else 32, help="tokens")
    made.add_argument("--generate", type=int, default=64 if on_gpu else 8, help="tokens")
    made.add_argument("--lora-tokens", type=int, default=512 if on_gpu else 16)
    made.add_argument("--lora-layers", type=int, default=16)
    made.add_argument("--repeats", type=int, default=3)
    made.add_argument("--layers", type=int, default=48, help="of the random model")
    made.add_argument("--experts", type=int, default=128, help="of the random model")
    made.add_argument("--vocabulary", type=int, default=151936, help="of the random model")
    return made


def main() -> int:
    options = parser().parse_args()
    mx.random.seed(0)
    length = max(options.prompt, options.lora_tokens + 1)
    if options.model == RANDOM_MODEL:
        model = random_qwen3(options.layers, options.experts, options.vocabulary)
        tokens = mx.random.randint(0, options.vocabulary, (length,))
    else:
        model, tokenizer = mlx_lm.load(options.model)
        tokens = mx.array(tokenizer.encode(TEXT * (length // 16 + 1))[:length])

    mx.eval(tokens)
    mx.synchronize()
    before = mx.get_active_memory()
    print(mlx_moe.patch(model, strict=True))
    mx.synchronize()
    print(
        f"active memory: {before / 1e6:.1f} MB, and {mx.get_active_memory() / 1e6:.1f} MB patched"
    )
    is_right = "logits" not in options.phases or logits_agree(model, tokens[: options.prompt])

    print(f"{'':<36}{'stock':>10}{'patched':>10}{'speed-up':>10}  stock peak MB  patched peak MB")
    if "prompt" in options.phases:
        work = prompt(model, tokens[: options.prompt])
        compare(
            model, f"prompt of {options.prompt}, tokens/s", work, options.repeats, options.prompt
        )
    if "generation" in options.phases:
        work = generation(model, tokens, options.generate)
        compare(model, "generation, tokens/s", work, options.repeats, options.generate)
    if "lora" in options.phases:
        layers = min(options.lora_layers, len(model.layers))
        model.freeze()
        linear_to_lora_layers(model, layers, {"rank": 8, "scale": 20.0, "dropout": 0.0})
        work = lora_step(model.train(), tokens[: options.lora_tokens + 1])
        name = f"LoRA, {layers} layers, {options.lora_tokens} tokens, ms"
        compare(model, name, work, options.repeats, None)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
