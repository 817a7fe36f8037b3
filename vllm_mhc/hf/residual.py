"""A stand-in for a decoder layer's residual tensor, on which the layer's own forward runs unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vllm_mhc.nn import Streams

Site = Callable[[Streams, Tensor | None], tuple[Streams, Tensor]]  # a HyperConnection

_ADDITIONS = ("add", "add_", "__add__", "__radd__", "__iadd__")


class Residual:
    """Reading it is the pre of the next of `sites`, and adding to it is the post. Anything else is an error."""

    def __init__(self, streams: Streams, sites: Sequence[Site] = (), follows_block: bool = False) -> None:
        self.streams, self.sites, self._follows_block = streams, sites, follows_block
        self._pre: tuple[Streams, Tensor] | None = None

    def read(self, norm_weight: Tensor | None = None) -> Tensor:
        if self._pre is None:
            if not self.sites:
                raise TypeError("the residual is read by more blocks than there are hyper-connections")
            self._pre = self.sites[0](self.streams, norm_weight)
        return self._pre[1]

    def __add__(self, h_out: Tensor) -> "Residual":
        if isinstance(h_out, Residual | int | float):
            raise TypeError("something other than a block's output is added to the residual")
        if self._pre is not None:
            return Residual(self._pre[0].post(h_out), self.sites[1:], follows_block=True)
        if not self._follows_block:
            raise TypeError("the residual is added to before any block has read it")
        # Parallel blocks, as in `residual + attention + mlp`, share one hyper-connection.
        total = self.streams.h_out + h_out.to(self.dtype)  # type: ignore[operator]
        return Residual(self.streams._replace(h_out=total), self.sites, follows_block=True)

    __radd__ = __add__

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> "Residual":
        """`tensor + residual` arrives here, and under Dynamo `residual + tensor` does too."""
        if func.__name__ not in _ADDITIONS or kwargs:
            raise TypeError(f"the residual is passed to {func.__name__}")
        first, second = args
        return first.__add__(second) if isinstance(first, Residual) else second.__add__(first)

    @property
    def shape(self) -> torch.Size:
        streams = self.streams.before_post.shape
        return streams[:-2] + streams[-1:]

    @property
    def dtype(self) -> torch.dtype:
        return self.streams.before_post.dtype

    @property
    def device(self) -> torch.device:
        return self.streams.before_post.device

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "Residual":
        """Only a cast that changes nothing."""
        streams = self.streams.before_post
        if streams.to(*args, **kwargs) is not streams:
            raise TypeError("the residual is cast to another dtype or device")
        return self


def read_residual(_module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """A forward pre-hook that gives a module h_in in place of the residual."""

    def read(value: Any) -> Any:
        return value.read() if isinstance(value, Residual) else value

    return tuple(read(value) for value in args), {name: read(value) for name, value in kwargs.items()}


def split_hidden_states(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """A layer's first argument, however it was passed, and the others."""
    if args:
        return args[0], args[1:], kwargs
    return kwargs["hidden_states"], (), {name: value for name, value in kwargs.items() if name != "hidden_states"}


def map_hidden_states(output: Any, change: Callable[[Any], Any]) -> Any:
    """A layer returns its hidden states alone, or first in a tuple."""
    return (change(output[0]), *output[1:]) if type(output) is tuple else change(output)
