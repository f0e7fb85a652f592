"""Muse Spark calls Metal kernels of mlx-lm's own. Elsewhere these take their places.

Stock and patched both run them, so they only need the right shapes and to pass their inputs on.
"""

import mlx.core as mx


def _norm(x, weight=None):
    return mx.fast.rms_norm(x, weight, 1e-5)


def qk_norm(qkvg, *, n_heads, n_kv_heads, head_dim, **_):
    heads = _norm(mx.unflatten(qkvg, -1, (-1, head_dim)))
    return heads[..., :n_heads, :], heads[..., n_heads : n_heads + n_kv_heads, :]


def rms_norm_sigmoid_gate(x, gate, **_):
    return _norm(x).swapaxes(1, 2).flatten(-2) * mx.sigmoid(gate)


def expert_routing(logits, bias, *, top_k, **_):
    ids = mx.argsort(logits + bias)[..., -top_k:]
    return ids, mx.take_along_axis(mx.sigmoid(logits), ids, -1)


def post_expert_norm_combine(experts, weights, **_):
    return (_norm(experts) * weights[..., None]).sum(-2)


def norm_add_norm(branch, stream, *, next_norm, **_):
    stream = stream + _norm(branch)
    return stream, next_norm and next_norm(stream)


STAND_INS = {
    "qk_norm": qk_norm,
    "qk_norm_rope": qk_norm,
    "rms_norm_sigmoid_gate": rms_norm_sigmoid_gate,
    "expert_routing": expert_routing,
    "post_expert_norm_combine": post_expert_norm_combine,
    "norm_add_norm": norm_add_norm,
    "pre_norm": lambda stream, norm, **_: norm(stream),
}
