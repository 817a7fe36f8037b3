"""Keeps a model from answering while it holds part of an update that failed."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.utils.hooks import RemovableHandle

from vllm_mhc.errors import CheckpointError


class Ledger:
    """Which tensors the current update has written, and which are left from failed ones until they are sent again."""

    def __init__(self, model: nn.Module) -> None:
        self.written: set[str] = set()
        self._model = model
        self._spoilt: set[str] = set()
        self._cause = ""
        self._hooks: list[RemovableHandle] = []

    def note(self, name: str) -> None:
        self.written.add(name)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """If the block fails once something has been written, the model's next step stops the engine."""
        try:
            yield
        except BaseException as error:
            if self.written:
                self._spoilt |= self.written
                self.written, self._cause = set(), str(error)
                self._set_hooks()
            raise

    def commit(self, is_whole: bool = False) -> None:
        """The current update has succeeded."""
        self._spoilt = set() if is_whole else self._spoilt - self.written
        self.written = set()
        self._set_hooks()

    def _set_hooks(self) -> None:
        for hook in self._hooks:
            hook.remove()
        # A replayed graph does not call the model, but its logits are still computed in Python.
        modules = (self._model, getattr(self._model, "logits_processor", None)) if self._spoilt else ()
        self._hooks = [module.register_forward_pre_hook(self._stop) for module in modules if module is not None]

    def _stop(self, *_: object) -> None:
        raise CheckpointError(f"the model is half old and half new, because a weight update failed: {self._cause}")
