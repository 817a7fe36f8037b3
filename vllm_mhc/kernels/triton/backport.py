"""Lets Triton 3.2 compile our kernels as they are written, with tuples of tiles and fields of constants.

It has no hook for this, so its code generator is subclassed. Any kernel but ours compiles as it did before.
"""

import ast
import inspect
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import triton.language as tl
from triton.compiler import code_generator
from triton.runtime import cache
from triton.runtime.jit import JITFunction


def constexpr_function(function: Callable[..., int]) -> Callable[..., Any]:
    """A function of integers that runs at compile time."""

    @wraps(function)
    def call(*arguments: Any, _builder: object = None) -> Any:
        result = function(*(argument.__index__() for argument in arguments))
        return result if _builder is None else tl.constexpr(result)  # the interpreter passes no builder

    call.__triton_builtin__ = True  # type: ignore[attr-defined]
    return call


def _is_ours(function: JITFunction) -> bool:
    return function.__module__.startswith(f"{__package__}.")


@contextmanager
def _replaced(owner: object, **values: object) -> Iterator[None]:
    before = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)


class _AnyGenerator(code_generator.CodeGenerator):
    def __new__(cls, *_args: Any, jit_fn: JITFunction | None = None, **_kwargs: Any) -> "_AnyGenerator":
        return object.__new__(_OurGenerator if jit_fn is not None and _is_ours(jit_fn) else cls)


class _OurGenerator(_AnyGenerator):
    """A tuple is a Python tuple of values. The IR never sees one, because our functions are expanded in place."""

    builtin_namespace = _AnyGenerator.builtin_namespace | {"min": min}  # which we only take of constants

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.lscope.get(node.value.id) if isinstance(node.value, ast.Name) else None
        if isinstance(owner, tl.constexpr) and isinstance(owner.value, tuple):
            return tl.constexpr(getattr(owner.value, node.attr))
        return super().visit_Attribute(node)

    def visit_Assign(self, node: ast.Assign) -> None:
        (target,) = node.targets
        if not isinstance(target, ast.Name):
            super().visit_Assign(node)
            return
        value = self.visit(node.value)
        if not isinstance(value, tuple):
            value = tl.semantic.to_tensor(value, self.builder)
        self.set_value(target.id, value)

    def call_JitFunction(self, function: JITFunction, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not _is_ours(function):
            return super().call_JitFunction(function, args, kwargs)
        arguments = inspect.signature(function.fn).bind(*args, **kwargs).arguments
        scope = {
            name: value if isinstance(value, tl.tensor | tuple) else tl.constexpr(value)
            for name, value in arguments.items()
        }
        body = function.parse().body[0].body
        result = body.pop().value if isinstance(body[-1], ast.Return) else None
        with _replaced(self, jit_fn=function, gscope=function.fn.__globals__, lscope=scope, local_defs={}):
            self.visit_compound_statement(body)
            return self.visit(result)

    def visit_Return(self, node: ast.Return) -> None:
        raise self._unsupported(node, "only a function's last statement may return, as it is expanded in place")


@contextmanager
def cache_manager(manager: type) -> Iterator[None]:
    """3.2's own setting for this, a variable of the environment, cannot be taken back once it has been read."""
    with nullcontext() if "TRITON_CACHE_MANAGER" in os.environ else _replaced(cache, __cache_cls=manager):
        yield


def install() -> None:
    code_generator.CodeGenerator = _AnyGenerator
