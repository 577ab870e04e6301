"""Runs each plan of a new package as close to its target as possible.

The levels, best first, are those of `package.checks`: on the device, on this machine, rebuilt for
this machine, and the graph alone on this machine's CPU.
"""

import contextlib
import logging
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmdeploy.api.checking.generation import GenerationCheck
from tvmdeploy.api.checking.self_check import CannotCheckError, PlanCheck, ReferenceCheck
from tvmdeploy.api.options import CheckOptions
from tvmdeploy.devices import probe_link
from tvmdeploy.errors import DeviceError, Error, InputError
from tvmdeploy.execution.access import DeviceAccess
from tvmdeploy.execution.deploy import deploy
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.source import ModelSource
from tvmdeploy.package import Package, checks
from tvmdeploy.package.writer import sealed_copy
from tvmdeploy.toolchain.runner import host_cpu_features
from tvmdeploy.toolchain.target import variant_device
from tvmdeploy.verification.subject import DraftSubject, HostSubject

_ELSEWHERE = "Compile with `--on WHERE`, or use `tvmdeploy verify MODEL PKG --on WHERE`."

# Writes the named variants again in this machine's code, or else the graph for the CPU alone.
Emulator = Callable[[Path, frozenset[str] | None], Package]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SelfCheck:
    levels: dict[str, str]  # of `package.checks`, for each variant
    summary: str
    gap: str  # what remains unchecked; the summary ends with it
    # What the placement report gains: the loss against the float32 model, if it was measured.
    report: dict[str, Any]

    @property
    def checked(self) -> bool:
        """Whether the package's own code ran and matched, in every plan."""
        return all(level in (checks.DEVICE, checks.HOST) for level in self.levels.values())


def check_compiled(
    source: ModelSource | GenerativeModel,
    package: Package,
    limits: CheckOptions | None = None,
    access: DeviceAccess | None = None,
    *,
    emulate: Emulator | None = None,
    has_driver: bool = False,
    sealed: bool = False,
) -> SelfCheck:
    """Run each plan on seeded inputs. CheckError if one is wrong, hangs or crashes.

    `has_driver` says that the package was compiled for the OpenCL driver at `access`. `sealed`
    says that it is a draft that will be sealed, so no device or driver may keep its code.
    """
    limits, access = limits or CheckOptions(), access or DeviceAccess()
    reference = (
        GenerationCheck(source)
        if isinstance(source, GenerativeModel)
        else ReferenceCheck(source, package, limits.min_sqnr)
    )
    with tempfile.TemporaryDirectory(prefix="tvmdeploy-") as folder:
        checker = _PlanChecker(
            reference, package, limits, access, emulate, has_driver, sealed, Path(folder)
        )
        found = {each.name: checker.check(each.name) for each in package.methods[0].variants}
    results = {plan: each.result for plan, each in found.items()}
    losses = [loss for result in results.values() for loss in result.report.get("loss", [])]
    by_summary = defaultdict(list)
    for plan, result in results.items():
        by_summary[result.summary].append(plan)
    named = (f"Plan{'s' * (len(p) > 1)} {', '.join(p)}: {text}" for text, p in by_summary.items())
    summary = " ".join(named if len(by_summary) > 1 else by_summary)
    gap = " ".join(dict.fromkeys(each.gap for each in found.values() if each.gap))
    gap += f" {_ELSEWHERE}" * bool(gap and not access.is_remote)
    levels = {plan: each.level for plan, each in found.items()}
    return SelfCheck(levels, f"{summary} {gap}".strip(), gap, {"loss": losses} if losses else {})


def expected_level(arch: str, needs: Iterable[str], access: DeviceAccess) -> str:
    """The level that a plan reaches unless a driver, a library or memory is lacking."""
    if access.is_remote:
        return checks.DEVICE
    return checks.EMULATED if _lack(arch, needs, *host_cpu_features()) else checks.HOST


def _lack(wanted: str, needs: Iterable[str], arch: str, features: frozenset[str]) -> str:
    """Why a CPU cannot run a plan's code, to follow its name in a message; empty if it can."""
    if wanted != arch:
        return f"cannot run {wanted} code"
    lacking = sorted(set(needs) - features)
    return f"lacks {', '.join(lacking)}" if lacking else ""


def _is_opencl(plan: str) -> bool:
    return variant_device(plan) == "opencl"


def _has_levels(package: Package, plan: str) -> bool:
    """Whether the plan's device has other variants, among which the runner would choose."""
    return sum(v.device == variant_device(plan) for v in package.methods[0].variants) > 1


@dataclass(frozen=True)
class _Finding:
    level: str
    result: PlanCheck
    gap: str


@dataclass
class _PlanChecker:
    reference: ReferenceCheck | GenerationCheck
    package: Package
    limits: CheckOptions
    access: DeviceAccess
    emulate: Emulator | None
    has_driver: bool
    sealed: bool
    folder: Path
    _emulated: dict[frozenset[str] | None, Package] = field(default_factory=dict)

    def check(self, plan: str) -> _Finding:
        reasons: list[str] = []
        for level, attempt in self._attempts(plan):
            try:
                result = attempt()
            except CannotCheckError as reason:
                _log.info("the %s plan cannot be checked as %r: %s", plan, level, reason)
                reasons.append(str(reason))
                continue
            except MemoryError:
                reasons.append("this machine's memory ran out.")
                break
            if not result.checked:
                return _Finding(checks.NONE, result, "")
            return _Finding(level, result, self._gap(plan, level, reasons))
        gap = f"The {plan} plan is unchecked: {reasons[-1]}"
        return _Finding(checks.NONE, PlanCheck(False, "Not checked."), gap)

    def _attempts(self, plan: str) -> Iterator[tuple[str, Callable[[], PlanCheck]]]:
        if self.access.is_remote:
            yield checks.DEVICE, lambda: self._on_device(plan)
        yield checks.HOST, lambda: self._on_host(plan)
        if self.emulate is None:
            return
        if self._host_lack(plan) or not self._has_host_libc:
            yield checks.EMULATED, lambda: self._run_emulated(plan, self._emulated_with(plan))
        if _is_opencl(plan):
            yield checks.GRAPH_ONLY, lambda: self._run_emulated("cpu", None)

    def _emulated_with(self, plan: str) -> frozenset[str]:
        """One build serves all the variants that this machine cannot run, since they share code."""
        names = (variant.name for variant in self.package.methods[0].variants)
        return frozenset({plan, *filter(self._host_lack, names)})

    def _gap(self, plan: str, level: str, reasons: list[str]) -> str:
        arch, gaps = self.package.target.arch, []
        if self.access.is_remote and level != checks.DEVICE:
            gaps.append(f"The {plan} plan was checked on this machine instead: {reasons[0]}")
        if level == checks.EMULATED:
            is_alone = arch == host_cpu_features()[0] and _has_levels(self.package, plan)
            code = f"{plan} plan's own" if is_alone else f"package's own {arch}"
            gaps.append(
                f"The {code} code remains unchecked: this machine "
                f"{self._host_lack(plan) or 'cannot load it'}, "
                "so it ran its own build of the same kernels."
            )
        if level == checks.GRAPH_ONLY:
            gaps.append(
                "The OpenCL kernels remain unchecked: this machine cannot run them, so it ran the "
                "same graph on its CPU."
            )
        elif _is_opencl(plan) and level != checks.DEVICE and not self._is_targets_driver:
            gaps.append("The OpenCL kernels ran on this machine's driver, and not on the target's.")
        return " ".join(gaps)

    def _lack(self, plan: str, arch: str, features: frozenset[str]) -> str:
        target, variants = self.package.target, self.package.methods[0].variants
        (own,) = (each.requires.cpu_features for each in variants if each.name == plan)
        return _lack(target.arch, [*target.cpu_features, *own], arch, features)

    def _host_lack(self, plan: str) -> str:
        return self._lack(plan, *host_cpu_features())

    @property
    def _has_host_libc(self) -> bool:
        return "-gnu" in self.package.target.triple

    @property
    def _is_targets_driver(self) -> bool:
        return self.has_driver and not self.access.is_remote

    def _run_emulated(self, plan: str, names: frozenset[str] | None) -> PlanCheck:
        assert self.emulate is not None
        if names not in self._emulated:
            path = self.folder / f"emulated-{len(self._emulated)}.tar"
            try:
                self._emulated[names] = self.emulate(path, names)
            except Error as error:  # not the package's fault, since its own code was built
                raise CannotCheckError(f"it cannot be built for this machine: {error}") from error
        return self._run_here(self._emulated[names], plan)

    def _on_host(self, plan: str) -> PlanCheck:
        if lack := self._host_lack(plan):
            raise CannotCheckError(f"this machine {lack}.")
        return self._run_here(self.package, plan, () if self._has_host_libc else (InputError,))

    def _run_here(
        self, package: Package, plan: str, excused: tuple[type[Error], ...] = ()
    ) -> PlanCheck:
        flags = [] if self.access.is_remote else self.access.driver.flags()
        subject = HostSubject(package, variant_device(plan), ["--quiet", *flags], self.folder)
        subject.forced = plan if _has_levels(self.package, plan) else None
        subject.is_secret, subject.timeout_s = self.sealed, self.limits.check_timeout_s
        # A missing driver or a lack of memory on this machine is not the plan's fault.
        if not (_is_opencl(plan) and self._is_targets_driver):
            excused += (DeviceError,)
        return self.reference.check(subject, "", excused)

    def _on_device(self, plan: str) -> PlanCheck:
        access, target, package = self.access, self.package.target, self.package
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(access.connect())
            info = probe_link(link)
            # A device may execute another architecture than its own, so that case is tried.
            is_foreign = target.arch != info.arch
            lack = self._lack(plan, info.arch, info.cpu_features)
            if lack and not is_foreign:
                raise CannotCheckError(f"{link.name} {lack}.")
            if self.sealed:
                package = stack.enter_context(sealed_copy(package))
            try:
                held = stack.enter_context(deploy(link, info, package, access))
            except InputError as error:
                if not is_foreign:
                    raise
                raise CannotCheckError(f"{link.name} {lack}.") from error
            flags = ["--quiet", *access.driver.flags()]
            if _is_opencl(plan) and not self.sealed:
                # The check's runs share one program cache, which is deleted with the job's folder.
                flags.append(f"--pre-compiled={held.job.folder}/programs.cache")
            timeout_s = self.limits.check_timeout_s
            subject = DraftSubject(
                held, package, variant_device(plan), flags, self.folder, timeout_s
            )
            subject.forced = plan if _has_levels(package, plan) else None
            excused: tuple[type[Error], ...] = (InputError,) if is_foreign else ()
            if _is_opencl(plan) and not self.has_driver:
                excused += (DeviceError,)
            return self.reference.check(subject, f" on {link.name}", excused)
