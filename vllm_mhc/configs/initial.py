"""Starting values for mHC tensors, with which a model computes exactly what its backbone does.

The streams start as copies. They stay copies, bit for bit, because h_post is 1 and h_res is uniform, and a block
reads their common value because h_pre sums to 1. But no two streams have the same share in it, so they
get different gradients, and part in training.
"""

import numpy as np
from numpy.typing import NDArray

from vllm_mhc.configs.layout import MhcLayout

# Too small to change an fp32 mix. The usual 1e-6 shrinks the residual at every block, and in bf16 that rounds
# every tie towards zero.
EXACT_HC_EPS = 1e-9

_SCALE = 0.01  # fn starts at zero, and would get no gradient if this did too


def _read_logits(streams: int, block: int) -> NDArray[np.float64]:
    """Each stream has half the share of the one before it, and each block starts with another stream."""
    weights = np.roll(0.5 ** np.arange(streams), block)
    return np.log(weights / (weights.sum() - weights))


def initial_tensors(layout: MhcLayout) -> dict[str, NDArray[np.float32]]:
    """Every mHC tensor of a checkpoint, by its full name."""
    tensors = {name: np.zeros(shape, np.float32) for name, shape in layout.tensor_shapes().items()}
    for block, name in enumerate(name for name in tensors if name.endswith("base")):
        tensors[name][: layout.streams] = _read_logits(layout.streams, block)
        tensors[name.removesuffix("base") + "scale"][:] = _SCALE
    return tensors
