"""Cross-compiling rtvm without CMake, and the steps that the libraries share with it."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from tvmdeploy.errors import MissingDependencyError
from tvmdeploy.toolchain.bionic import BionicBuild, clear_pie_flag
from tvmdeploy.toolchain.builds import Build
from tvmdeploy.toolchain.cache import Progress, cached_file
from tvmdeploy.toolchain.commands import CommandError, run_commands
from tvmdeploy.toolchain.objects import (
    ObjectCache,
    Unit,
    cipher_units,
    digest_of,
    project_files,
    sources_in,
    system_headers,
    units,
)

_STEPS_PER_REPORT = 12

# Given a folder to work in and the object files, returns the file that it made of them.
Linker = Callable[[Path, list[Path]], Path]


def build_runner(build: Build, progress: Progress | None = None) -> Path:
    """The cached runner, which is built first if its sources or its compiler have changed."""

    def link(folder: Path, objects: list[Path]) -> Path:
        run_commands([[*build.program_linker(), *objects, "-o", "rtvm"]], folder)
        if isinstance(build, BionicBuild):
            clear_pie_flag(folder / "rtvm")
        return folder / "rtvm"

    sources = [path for path in sources_in("src", "tools") if path.parent.name != "api"]
    return build_product(build, "runner", "rtvm", sources, link, progress)


def build_product(
    build: Build,
    what: str,
    file_name: str,
    sources: Sequence[Path],
    link: Linker,
    progress: Progress | None,
    more_units: Callable[[], list[Unit]] | None = None,
) -> Path:
    """A cached file made from `sources` and `more_units`. Messages call it `what`."""

    def make(folder: Path) -> Path:
        cache = ObjectCache(build.name, build.compiler_version())
        support = build.runtime()
        if any(source.parent.name == "seal" for source in sources):
            support += cipher_units(build.arch, build.cipher_target)
        own = [unit for each in sources for unit in units(build.compiler_for(each), [each])]
        own += more_units() if more_units else []
        preparation = build.prepare(folder)
        first, second = cache.lacking(support), cache.lacking(own)
        # The largest first, so that no core is left with one at the end.
        second.sort(key=lambda unit: -unit.source.stat().st_size)
        done, total = itertools.count(), len(preparation) + len(first) + len(second) + 1

        def report() -> None:
            count = next(done)
            # A line for each object would fill a log.
            if progress and (count % _STEPS_PER_REPORT == 0 or count == total):
                progress(f"Building the {build.name} {what}, once: {count}/{total}")

        report()
        cache.compile(first, folder, report, beside=preparation)
        cache.compile(second, folder, report)
        product = link(folder, [cache.path(unit) for unit in (*support, *own)])
        report()
        return product

    # This folder's Python stands for the compiler's flags.
    files = [*project_files(".c", ".cc", ".h", ".inc", ".map", ".toml", ".zig"), *system_headers()]
    key = digest_of(build.compiler_version(), [*files, *sorted(Path(__file__).parent.glob("*.py"))])
    name = f"{build.name}-{what.replace(' ', '-')}-{key}"
    try:
        return cached_file(f"runners/{name}/{file_name}", make, progress)
    except CommandError as error:
        raise MissingDependencyError(
            f"cannot build the {build.name} {what}:\n{error}\n{build.remedy}"
        ) from error
