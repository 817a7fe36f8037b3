"""The three ways to replace a name in vLLM, and how a list of them is applied: all or none."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial, wraps
from importlib.metadata import version
from pkgutil import resolve_name
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from vllm_mhc.configs.spec import MhcSpec


class CallSiteError(RuntimeError):
    """vLLM or vllm-ascend no longer calls mHC in the way that we expect."""


@dataclass(frozen=True)
class Site:
    """A function or method, at "module:name" or "module:Class.name", that `replacement(spec, ...)` stands for."""

    target: str
    replacement: Any
    releases: str = field(default="", kw_only=True)  # the vLLM releases that must have it, if not all

    @property
    def name(self) -> str:
        return self.target.partition(":")[2]

    def is_expected(self) -> bool:
        return Version(version("vllm")).base_version in SpecifierSet(self.releases)

    def find(self) -> tuple[Any, str]:
        """The module or class that holds the target, and the target's name there."""
        module = self.target.partition(":")[0]
        holder, _, attribute = self.name.rpartition(".")
        return resolve_name(f"{module}:{holder}"), attribute

    def prepare(self, spec: MhcSpec) -> Callable[[], object]:
        """Check the target, and return the step that replaces it."""
        holder, attribute = self.find()
        original = getattr(holder, attribute)
        self._check_parameters(_parameters(original))
        return partial(setattr, holder, attribute, wraps(original)(_bind(self.replacement, spec)))

    def _check_parameters(self, theirs: list[str]) -> None:
        ours = list(inspect.signature(self.replacement).parameters.values())[1:]
        names, required = [p.name for p in ours], sum(p.default is p.empty for p in ours)
        # An older release may lack the last optional parameters.
        if theirs != names[: max(len(theirs), required)]:
            raise CallSiteError(f"takes ({', '.join(theirs)}); expected ({', '.join(names)})")


class Op(Site):
    """One of vLLM's CustomOps, replaced through vLLM's own registry."""

    def prepare(self, spec: MhcSpec) -> Callable[[], object]:
        from vllm.model_executor.custom_op import CustomOp, op_registry_oot

        op = getattr(*self.find())
        self._check_parameters(_parameters(op.forward_cuda)[1:])
        if (rival := op_registry_oot.get(self.name)) and rival.__module__ != __name__:
            raise CallSiteError(f"is already replaced by {rival.__module__}")
        members = {"__module__": __name__, "forward": staticmethod(_bind(self.replacement, spec))}

        def register() -> None:
            op_registry_oot.pop(self.name, None)  # ours, from an earlier engine
            CustomOp.register_oot(type(f"Plugin{self.name}", (op,), members), name=self.name)

        return register


class Switch(Site):
    """A flag, or a function that returns one, by which a model chooses its mHC path. It becomes `replacement`."""

    def prepare(self, spec: MhcSpec) -> Callable[[], object]:
        holder, attribute = self.find()
        value, is_function = self.replacement, callable(getattr(holder, attribute))
        return partial(setattr, holder, attribute, (lambda *_, **__: value) if is_function else value)


def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _bind(replacement: Callable[..., Any], spec: MhcSpec) -> Callable[..., Any]:
    # Not a partial, which would not become a method when set on a class.
    def call(*args: Any, **kwargs: Any) -> Any:
        return replacement(spec, *args, **kwargs)

    return call


def patch(sites: Iterable[Site], spec: MhcSpec) -> list[Site]:
    """Replace every site that this release has, and return those. On any mismatch, replace none and raise."""
    steps, faults = {}, []
    for site in sites:
        try:
            steps[site] = site.prepare(spec)
        except (ImportError, AttributeError) as error:
            if site.is_expected():
                faults.append(f"{site.target} cannot be found ({error})")
        except CallSiteError as error:
            faults.append(f"{site.target} {error}")
    if faults:
        raise CallSiteError(
            f"vllm-mhc cannot take over this model's mHC in vLLM {version('vllm')}, and has changed nothing: "
            f"{'; '.join(faults)}. Use a supported release, or serve the model without --plugin mhc"
        )
    for step in steps.values():
        step()
    return list(steps)
