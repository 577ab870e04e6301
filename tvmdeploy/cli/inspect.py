"""Describe or draw a model or a package."""

import argparse
import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from tvmdeploy import options
from tvmdeploy.cli.arguments import add_key_argument
from tvmdeploy.cli.model_arguments import add_model_arguments, model_keywords
from tvmdeploy.errors import InputError, UsageError
from tvmdeploy.files import atomic_write
from tvmdeploy.inspection.facts import SCHEMA, ModelFacts, PackageFacts, PlanFacts

if TYPE_CHECKING:
    from tvmdeploy.package import Package


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="MODEL|PKG", help="a model, a package, or one of each"
    )
    parser.add_argument("--names", action="store_true", help="list every node, tensor and kernel")
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="save everything as JSON; print it without FILE",
    )
    parser.add_argument("--svg", metavar="FILE", help="draw the graph; both, side by side")
    add_model_arguments(parser)
    package = parser.add_argument_group("for a package")
    add_key_argument(package)
    package.add_argument(
        "--profile",
        metavar="REPORT.json",
        help="show and colour by the times of `tvmdeploy run --profile --json REPORT.json`",
    )
    package.add_argument(
        "--device",
        choices=options.PROCESSORS,
        help="the plan to show (default: print all, and draw the profiled or first one)",
    )
    package.add_argument(
        "--save-files",
        metavar="FOLDER",
        help="write the tokenizer and the other files that a language or speech model carries",
    )


def execute(arguments: argparse.Namespace) -> None:
    from tvmdeploy.inspection import panels, svg, text
    from tvmdeploy.package import Package

    model_path, package_path = _sort_paths(arguments)
    _check_outputs(arguments, model_path, package_path)
    opened = Package(package_path, key_file=arguments.key_file) if package_path else None
    package = _describe_package(opened, arguments) if opened else None
    plans = _chosen_plans(package, arguments) if package else []
    model, encoder = _read_model(model_path, package, arguments) if model_path else (None, None)

    if opened and arguments.save_files is not None:
        _save_files(opened, model_path, arguments)
    if arguments.svg:
        plan = next((p for p in plans if p.total_ms is not None), plans[0]) if plans else None
        drawn = [panels.model_panel(model, plan)] if model else []
        drawn += [panels.plan_panel(package, plan)] if package and plan else []
        with atomic_write(arguments.svg) as file:
            file.write(svg.draw(drawn).encode())
    if arguments.json:
        found = {"model": model, "encoder": encoder, "package": package}
        document = {name: asdict(facts) for name, facts in found.items() if facts}
        content = json.dumps({"schema": SCHEMA, **document}, indent=2)
        if arguments.json == "-":
            print(content)
            return
        with atomic_write(arguments.json) as file:
            file.write(content.encode() + b"\n")
    sections = [text.model_lines(model, arguments.names)] if model else []
    sections += [text.model_lines(encoder, arguments.names, "Encoder of")] if encoder else []
    sections += [text.package_lines(package, plans, arguments.names)] if package else []
    print("\n\n".join(map("\n".join, sections)))


def _sort_paths(arguments: argparse.Namespace) -> tuple[Path | None, Path | None]:
    from tvmdeploy.inspection.package import is_package

    paths = list(map(Path, arguments.paths))
    packages = list(filter(is_package, paths))
    models = [path for path in paths if path not in packages]
    for path in paths:
        if not (path.exists() or _generates(path, arguments)):
            raise InputError(f"{path} does not exist. Give the path of a model or a package.")
    if len(models) > 1 or len(packages) > 1:
        kind = "models" if len(models) > 1 else "packages"
        raise UsageError(f"there are several {kind}. Give a model, a package, or one of each.")
    for name, value in model_keywords(arguments).items():
        if value is not None and not models and name != "dims":
            raise UsageError(f"--{name.replace('_', '-')} is for a model. Add the model's path.")
    if arguments.key_file is not None and not packages:
        raise InputError(f"{models[0]} is not a sealed package. Leave out --key-file.")
    for name in ("profile", "device", "save_files"):
        if getattr(arguments, name) and not packages:
            raise UsageError(
                f"--{name.replace('_', '-')} is for a package. Add the package's path."
            )
    return next(iter(models), None), next(iter(packages), None)


def _check_outputs(arguments: argparse.Namespace, model: Path | None, package: Path | None) -> None:
    from tvmdeploy.overwriting import check_outputs

    json_file = None if arguments.json == "-" else arguments.json
    check_outputs([arguments.svg, json_file], vars(arguments), {"model": model, "package": package})
    # `--json MODEL PKG` is an easy slip, so a file is replaced only by one of its own kind.
    for name, start in ((arguments.svg, b"<"), (json_file, b"{")):
        path = Path(name or ".").resolve()
        if not path.is_file() or path.suffix in (".svg", ".json"):
            continue
        with path.open("rb") as file:
            if file.read(1) not in (start, b""):
                raise UsageError(f"writing {name} would replace another file. Choose another path.")


def _save_files(package: "Package", model: Path | None, arguments: argparse.Namespace) -> None:
    from tvmdeploy.inspection.generation import file_destinations
    from tvmdeploy.overwriting import refuse_overwriting

    folder = Path(arguments.save_files)
    destinations = file_destinations(package, folder)
    outputs = [*destinations.values(), arguments.svg, arguments.json]
    refuse_overwriting(outputs, vars(arguments), {"model": model, "package": package.path})
    contents = {path: package.read_file(name) for name, path in destinations.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"cannot create the folder {folder}: {error.strerror}. Check --save-files."
        ) from error
    for path, content in contents.items():
        with atomic_write(path) as file:
            file.write(content)


def _describe_package(opened: "Package", arguments: argparse.Namespace) -> PackageFacts:
    from tvmdeploy.inspection.package import describe_package
    from tvmdeploy.inspection.profile import add_times, profiled_sizes
    from tvmdeploy.package.dimensions import open_dimensions, still_open
    from tvmdeploy.package.inputs import stated_sizes

    dims = arguments.dims or {}
    if arguments.paths[1:]:  # the others say how the model was compiled
        symbols = open_dimensions(opened.inputs)
        dims = {name: n for name, n in dims.items() if name in symbols and isinstance(n, int)}
    profiled = profiled_sizes(Path(arguments.profile)) if arguments.profile else {}
    sizes = still_open(stated_sizes(opened.inputs, None, dims), profiled) | profiled
    package = describe_package(opened, sizes)
    if arguments.profile:
        add_times(package, Path(arguments.profile))
    return package


def _chosen_plans(package: PackageFacts, arguments: argparse.Namespace) -> list[PlanFacts]:
    if arguments.device is None:
        return package.plans
    device = options.PROCESSORS[arguments.device]
    plans = [plan for plan in package.plans if plan.device == device]
    if not plans:
        known = " or ".join(dict.fromkeys(plan.device for plan in package.plans))
        raise InputError(f"{package.path} has no {device} plan. Use --device {known}.")
    if arguments.profile and all(plan.total_ms is None for plan in plans):
        raise InputError(
            f"{arguments.profile} has no times of the {device} plan. "
            f"Profile a run with --device {arguments.device}, or leave --device out."
        )
    return plans


def _read_model(
    path: Path, package: PackageFacts | None, arguments: argparse.Namespace
) -> tuple[ModelFacts, ModelFacts | None]:
    """The model, or its decoder and its encoder."""
    from tvmdeploy.api.importing import open_source
    from tvmdeploy.api.options import ModelOptions
    from tvmdeploy.compiler.precision import Precision
    from tvmdeploy.frontend.formats.store import temporary_conversions
    from tvmdeploy.frontend.source import ModelSource
    from tvmdeploy.inspection import model

    keywords = model_keywords(arguments)
    precision = Precision(quantize=keywords.pop("quantize"))
    if package and package.generation and _generates(path, arguments):
        # Beside a package, --dim is for its plans.
        keywords |= {"context": keywords["context"] or package.generation.context, "dims": None}
    with temporary_conversions(arguments.key_file is not None):
        # Looking inside is how one finds out why a conversion differs.
        source = open_source(ModelOptions(path, accept_conversion=True, **keywords), precision)
        if isinstance(source, ModelSource):
            if package:
                model.check_origin(source, package)
            return model.describe_model(source, package), None
        if package:
            model.check_generative_origin(source, package)
        return model.describe_generative(source)


def _generates(path: Path, arguments: argparse.Namespace) -> bool:
    from tvmdeploy.frontend.generative.kinds import is_generative

    return is_generative(path, arguments.model_format)
