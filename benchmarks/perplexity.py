"""A model's perplexity, patched beside stock, on the reference manual that ships with Python.

    python benchmarks/perplexity.py PATH_OR_HUB_NAME

Both round differently, so each line gives the standard error of their difference. The patched
model in float32 shows how far rounding has moved each of them.
"""

import argparse
import math
from pydoc_data.topics import topics
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx_lm

import mlx_moe


def losses(model: Any, tokens: mx.array) -> mx.array:
    logits = model(tokens[None, :-1])[0].astype(mx.float32)
    result: mx.array = nn.losses.cross_entropy(logits, tokens[1:])
    mx.eval(result)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--samples", type=int, default=16)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sample")
    options = parser.parse_args()

    (stock, tokenizer), (patched, _), (wide, _) = (mlx_lm.load(options.model) for _ in range(3))
    wide.set_dtype(mx.float32)
    for model in (patched, wide):
        mlx_moe.patch(model, strict=True)
    passages = (tokenizer.encode(" ".join(topics[name].split())) for name in sorted(topics))
    samples = [mx.array(p[: options.length + 1]) for p in passages if len(p) > options.length]

    print(f"{'tokens':>8}{'float32':>10}{'stock':>10}{'patched':>10}  patched against stock")
    found = mx.zeros((3, 0))
    for sample in samples[: options.samples]:
        new = mx.stack([losses(model, sample) for model in (wide, stock, patched)])
        found = mx.concatenate([found, new], axis=1)
        count, differences = found.shape[1], found[2] - found[1]
        perplexities = "".join(f"{math.exp(float(row.mean())):>10.3f}" for row in found)
        change, error = math.expm1(float(differences.mean())), float(differences.std()) / count**0.5
        print(f"{count:>8}{perplexities}  {change:+.2%} ± {error:.2%}")


if __name__ == "__main__":
    main()
