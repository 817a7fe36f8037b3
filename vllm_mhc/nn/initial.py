"""Starting values, with which an mHC model computes what it would with a plain residual.

The streams start as copies. They stay copies, because h_post is 1 and each row and column of h_res sums to 1, and
a block reads their common value because h_pre sums to 1. But no two streams have the same share in it, so they get
different gradients, and part in training.
"""

import math

from vllm_mhc.configs.spec import MhcSpec

# Too small to change an fp32 mix. The usual 1e-6 shrinks the residual at every block, and in bf16 that rounds
# every tie towards zero.
EXACT_HC_EPS = 1e-9

SCALE = 0.01  # fn starts at zero, and would get no gradient if this did too


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def pre_logits(streams: int, index: int) -> list[float]:
    """Each stream has half the share of the one before it, starting from stream `index`."""
    shares = [0.5 ** ((stream - index) % streams) for stream in range(streams)]
    return [_logit(share / sum(shares)) for share in shares]


def post_logits(streams: int, spec: MhcSpec) -> list[float]:
    """h_post is 1, unless this variant cannot reach 1."""
    is_reachable = 0 < 1 - spec.post_eps < spec.post_scale
    return [_logit((1 - spec.post_eps) / spec.post_scale) if is_reachable else 0.0] * streams


def res_logits(streams: int, spec: MhcSpec) -> list[float]:
    """As near to uniform as powers of two allow: a third or a fifth of a stream would be rounded."""
    if spec.mix == "identity":
        return []
    doubled = 2 ** math.ceil(math.log2(streams)) - streams
    return [math.log(2) * ((column - row) % streams < doubled) for row in range(streams) for column in range(streams)]
