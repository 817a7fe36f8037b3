"""Starting values for mHC tensors, with which a model computes exactly what its backbone does.

The streams start as copies. They stay copies, bit for bit, because h_post is 1 and h_res is uniform, and a block
reads their common value because h_pre sums to 1. But each block favours another stream, so the streams get
different gradients and part with the first step of training.
"""

import numpy as np
from numpy.typing import NDArray

from vllm_mhc.configs.layout import MhcLayout

# Too small to change an fp32 mix. The usual 1e-6 shrinks the residual at every block, and in bf16 that rounds
# every tie towards zero.
EXACT_HC_EPS = 1e-9

_FAVOURED_SHARE = 0.75
_SCALE = 0.01  # fn starts at zero, and would get no gradient if this did too


def _read_logits(streams: int, block: int) -> NDArray[np.float64]:
    shares = np.full(streams, (1 - _FAVOURED_SHARE) / (streams - 1))
    shares[block % streams] = _FAVOURED_SHARE
    return np.log(shares / (1 - shares))


def initial_tensors(layout: MhcLayout) -> dict[str, NDArray[np.float32]]:
    """Every mHC tensor of a checkpoint, by its full name."""
    tensors = {name: np.zeros(shape, np.float32) for name, shape in layout.tensor_shapes().items()}
    for block, name in enumerate(name for name in tensors if name.endswith("base")):
        tensors[name][: layout.streams] = _read_logits(layout.streams, block)
        tensors[name.removesuffix("base") + "scale"][:] = _SCALE
    return tensors
