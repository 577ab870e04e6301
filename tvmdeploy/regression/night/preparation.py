"""The host's heavy work for a case, which is all done before anything is timed."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvmdeploy.devices import DeviceInfo, Job, connect
from tvmdeploy.errors import DeviceError, InputError
from tvmdeploy.execution.deploy import build_runner, refuse_foreign
from tvmdeploy.extents import show_dims
from tvmdeploy.package import Package
from tvmdeploy.package.dimensions import sizes_set_by
from tvmdeploy.package.inputs import (
    before_seeding,
    choose_fill_mode,
    input_shapes_of,
    named_arrays,
    prepare_inputs,
    stated_sizes,
)
from tvmdeploy.package.npz import open_npz, write_npz
from tvmdeploy.progress import Progress, Step
from tvmdeploy.regression.history import artifacts
from tvmdeploy.regression.night import prompts, reference
from tvmdeploy.regression.night.reference import Expectation
from tvmdeploy.regression.suite import Case, Settings
from tvmdeploy.regression.suite.matrix import has_opencl
from tvmdeploy.version import __version__

_COMPILER_FOLDERS = ("frontend", "graph", "compiler", "workloads", "backends", "toolchain")
_SHOWN_DIGITS = 12

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prepared:
    """`folder` is the case's own, and holds `inputs`. Cases with equal `recipe` share a package."""

    case: Case
    folder: Path
    package: Package
    inputs: Path
    expectation: Expectation | None
    context: dict[str, str]
    recipe: str
    timed_tokens: int = 0  # how many one latency is for, where that gives a rate


def prepare_case(
    case: Case,
    info: DeviceInfo,
    folder: Path,
    settings: Settings,
    done: Sequence[Prepared],
    progress: Progress,
) -> Prepared:
    """Reuses the package of a case in `done` that differs only in how it runs."""
    packages = {each.recipe: each.package for each in done}
    folder.mkdir()
    given, fill_mode = named_arrays(case.inputs), choose_fill_mode(case.fill_mode, case.inputs)
    inputs, expectation = folder / "inputs.npz", None
    if case.model is None:
        assert case.package is not None
        recipe = str(case.package)
        package = packages.get(recipe) or _copy_package(case.package, folder)
        sizes = stated_sizes(package.inputs, None, case.dims)
        context = {"compiler": package.manifest.producer}
    else:
        options = dict(case.compile_options)
        fixed = {} if case.dims or case.phase else input_shapes_of(given)
        options["input_shapes"] = fixed | dict(options.get("input_shapes") or {})
        options |= {
            "on": case.on,
            "ssh_config": case.ssh_config,
            "opencl_library": case.opencl_library,
            "opencl_device": case.opencl_device,
        }
        recipe = repr((case.model, sorted(options.items())))
        with _host_lock(case, settings):
            package = packages.get(recipe) or _compile(case, options, folder, settings, progress)
            sizes = stated_sizes(package.inputs, None, case.dims)
            if case.expected_outputs is None and not case.phase:
                given = before_seeding(package.inputs, given, fill_mode, sizes)
                expectation = reference.from_model(case, package, given, sizes, inputs)
        context = _compile_context(case, case.model)
    timed_tokens = 0
    if case.phase:
        prompt = prompts.prompt_inputs(case, package)
        write_npz(inputs, prompt)
        measured, timed_tokens = prompts.lengths(prompt), prompts.timed_tokens(case.phase, prompt)
    else:
        if expectation is None:
            write_npz(inputs, prepare_inputs(package.inputs, given, fill_mode, sizes))
        measured = sizes_set_by(package.inputs, input_shapes_of(open_npz(inputs)))
    if measured:
        context["sizes"] = show_dims(measured)
    if case.expected_outputs is not None:
        names = [spec.name for spec in package.outputs]
        expected = open_npz(case.expected_outputs)
        if not expected or expected.keys() - set(names):
            raise InputError(
                f"{case.expected_outputs} holds {list(expected)}, and the outputs are {names}. "
                "Save the expected outputs under those names."
            )
        expectation = Expectation(case.expected_outputs, str(case.expected_outputs))
    if package.target.arch != info.arch:
        with connect(case.on, ssh_config=case.ssh_config) as link:
            refuse_foreign(link, info, package.target, settings.lock_timeout_s)
    build_runner(package.target, info, progress)
    return Prepared(case, folder, package, inputs, expectation, context, recipe, timed_tokens)


def _compile(
    case: Case, options: dict, folder: Path, settings: Settings, progress: Progress
) -> Package:
    from tvmdeploy.api.compile import compile_model

    assert case.model is not None
    progress(Step(f"Compiling {case.name} for {case.on}"))
    draft = folder / "package.tar"
    # The night checks the outputs on the device, but a generator's only against the last night's.
    compiled = compile_model(
        case.model,
        draft,
        **options,
        verify=case.phase is not None,
        lock_timeout_s=settings.lock_timeout_s,
        progress=progress,
    )
    package = _copy_package(compiled.path, folder)
    draft.unlink(missing_ok=True)
    return package


@contextlib.contextmanager
def _host_lock(case: Case, settings: Settings) -> Iterator[None]:
    """Hold this machine's lock, so as not to disturb another job's measurement on it."""
    with contextlib.ExitStack() as stack:
        # The compiler takes that lock itself to ask this machine's OpenCL driver.
        if case.on != "local" or not has_opencl(dict(case.compile_options)):
            job = Job(connect("local"), lock_timeout_s=settings.lock_timeout_s)
            try:
                stack.enter_context(job)
            except DeviceError as error:
                _log.warning("compiling without this machine's lock: %s", error)
        yield


def _copy_package(path: Path, folder: Path) -> Package:
    """A verified copy, since a build job may replace the file during the night.

    Baselines run from such copies too. That keeps the comparison fair, because how a file was
    written affects how fast its pages are mapped.
    """
    original = Package(path)
    for name in original.members:
        original.verify(name)
    artifacts.copy(path, folder / "package")
    return Package(folder / "package")


def short(digest: str) -> str:
    return digest[:_SHOWN_DIGITS]


def _compile_context(case: Case, model: Path) -> dict[str, str]:
    from tvmdeploy.frontend.generative.kinds import find_layout

    options = dict(case.compile_options)
    records = options.pop("tuning_records", None)
    return {
        "model": _content(model if model.is_absolute() else find_layout(model).folder),
        "compiler": _compiler(),
        "compile options": json.dumps(options, sort_keys=True, default=_described),
        "tuning records": _content(Path(records)) if records else "none",
    }


def _described(value: object) -> str:
    """A checkout may lie elsewhere each night, so a file is known by its content."""
    return _content(value) if isinstance(value, Path) and value.exists() else str(value)


def _content(path: Path) -> str:
    if not path.is_dir():
        return short(artifacts.file_digest(path))
    return _digest_of(sorted(file for file in path.rglob("*") if file.is_file()))


def _digest_of(files: list[Path]) -> str:
    return short(hashlib.sha256("".join(map(artifacts.file_digest, files)).encode()).hexdigest())


@functools.cache
def _compiler() -> str:
    """The compiler's identity. A digest of its source tells apart commits of one version."""
    root = Path(__file__).parents[2]
    files = sorted(file for name in _COMPILER_FOLDERS for file in (root / name).rglob("*.py"))
    tvm = importlib.metadata.version("apache-tvm")
    return f"tvmdeploy {__version__} ({_digest_of(files)}), TVM {tvm}"
