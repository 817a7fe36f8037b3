"""Try every backend of a device, then put the one that serving would use through the checks."""

from collections.abc import Callable

import torch

from vllm_mhc import envs
from vllm_mhc.errors import BackendError, DeviceFault
from vllm_mhc.kernels import selection
from vllm_mhc.kernels.backend import Backend, Problem, ReferenceBackend
from vllm_mhc.tools.doctor.checks import CHECKS
from vllm_mhc.tools.doctor.machine import describe_machine
from vllm_mhc.tools.doctor.report import Finding, Report


def _try_backend(name: str, problem: Problem) -> Finding:
    kind = problem.device.type
    if name not in (*selection.PREFERENCE.get(kind, ()), ReferenceBackend.name, envs.forced_backend()):
        return Finding("skipped", f"not tried on {kind} unless {envs.BACKEND} names it")
    try:
        selection.checked_backend(name, problem)
    except DeviceFault:
        raise
    except BackendError as error:
        # Serving would move on from a backend that crashes or is wrong too, but that is a fault to report.
        return Finding("failed" if error.is_failure else "unavailable", str(error))
    return Finding("ok", "agrees with the reference in fp64")


def _run_check(check: Callable[[Backend], Finding], backend: Backend) -> Finding:
    try:
        return check(backend)
    except Exception as error:  # vendor libraries fail with any type
        return Finding("failed", f"{type(error).__name__}: {error}")


@torch.no_grad()
def examine(problem: Problem) -> Report:
    machine = describe_machine(problem.device)  # first, because a crash can leave the device unusable
    untried = dict.fromkeys(selection.BACKENDS, Finding("skipped", "not tried after the device's fault"))
    report = Report(machine, str(problem), untried, selected=None, checks={})
    for name in selection.BACKENDS:
        try:
            report.backends[name] = _try_backend(name, problem)
        except DeviceFault as error:
            report.backends[name] = Finding("failed", str(error))
            return report
    try:
        backend, failures = selection.choose(
            problem.device, problem.dtype, problem.streams, problem.hidden, problem.spec.key
        )
    except BackendError as error:
        report.checks["selection"] = Finding("failed", str(error))
    else:
        # A backend that passed a moment ago may have failed this time.
        report.backends |= {name: Finding("failed", str(error)) for name, error in failures.items()}
        report.selected = backend.name
        report.checks["selection"] = Finding("ok", backend.name + backend.remark)
        report.checks |= {name: _run_check(check, backend) for name, check in CHECKS.items()}
    return report
