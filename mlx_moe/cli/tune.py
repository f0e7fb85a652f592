"""`mlx-moe tune`."""

import argparse
import json
import sys
from functools import partial

from tqdm import tqdm

from mlx_moe import _cache_folder, _engines
from mlx_moe._bench.machine import describe
from mlx_moe._checkpoints.loading import load_unpatched
from mlx_moe._checkpoints.locating import located
from mlx_moe._models.layers import expert_layers
from mlx_moe._tuning import cache, machine, tuner
from mlx_moe._tuning.search import fastest


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlx-moe tune",
        description="Times the candidate kernels and stock MLX on each shape of expert layer in a"
        " model. `patch` and the other commands then use the winners.",
    )
    parser.add_argument("--model", required=True, help="a folder, or a model on the hub")
    parser.add_argument("--quick", action="store_true", help="the short run that `patch` does")
    parser.add_argument("--json", action="store_true", help="print every timing, for a report")
    parser.add_argument("--trust-remote-code", action="store_true")
    return parser


def _row(tokens: int, seconds: dict[str, float]) -> str:
    winner = fastest(seconds)
    stock = f"{seconds['stock'] * 1e3:.3f}" if "stock" in seconds else "dropped"
    return f"{tokens:>8}  {winner:<56}{seconds[winner] * 1e3:>10.3f}{stock:>10}"


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    located(options.model)
    if named := _engines.current():
        print(f"MLX_MOE_ENGINE sends every layer to {named[0].name}, so there is nothing to tune.")
        return 0
    # Only the layers that are timed are ever read.
    trust = {"trust_remote_code": True} if options.trust_remote_code else {}
    model = load_unpatched(options.model, None, {"lazy": True, **trust})[0]
    layers = expert_layers(model)
    served = [layer for layer in layers if not (layer.obstacle() or layer.why_unfused())]
    if not served:
        why = layers[0].obstacle() or layers[0].why_unfused() if layers else "it is a dense model"
        raise ValueError(f"{options.model} has nothing to tune: {why}")

    problems = {problem.name: problem for problem in tuner.problems(model, served)}
    effort = tuner.QUICK if options.quick else tuner.THOROUGH
    total = sum(len(problem.sizes(effort)) for problem in problems.values())
    table: list[dict[str, object]] = []
    out = sys.stderr if options.json else sys.stdout
    with tqdm(total=total, unit="size", leave=False) as bar:
        say = partial(bar.write, file=out)
        for problem in problems.values():
            say(f"{problem.name}\n{'tokens':>8}  {'winner':<56}{'ms':>10}{'stock ms':>10}")
            winners = {}
            try:
                for tokens, seconds in problem.timings(effort):
                    winners[tokens] = fastest(seconds)
                    say(_row(tokens, seconds))
                    table.append(
                        {
                            "layer": problem.name,
                            "tokens": tokens,
                            "winner": winners[tokens],
                            "seconds": seconds,
                        }
                    )
                    bar.update()
            except machine.Busy as busy:
                say(f"Not saved: {busy}. Try again when the machine is idle.")
                return 1
            if not cache.write(problem.name, winners):
                say(f"Not saved: cannot write to {_cache_folder.folder()}. Set MLX_MOE_CACHE.")
                return 1
    print(f"Saved in {_cache_folder.folder()}", file=out)
    if options.json:
        print(json.dumps({"machine": describe(), "timings": table}, indent=1))
    return 0
