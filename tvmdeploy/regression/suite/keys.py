"""The keys of a suite, and the reading of one table of them."""

from collections.abc import Mapping
from typing import Any

from tvmdeploy.compiler.pass_names import MAX_OPT_LEVEL
from tvmdeploy.compiler.precision import WEIGHT_DTYPES
from tvmdeploy.errors import Error
from tvmdeploy.options import FILL_MODES
from tvmdeploy.regression.suite import values
from tvmdeploy.regression.suite.cases import PHASES
from tvmdeploy.regression.suite.source import Place, Source, suggest
from tvmdeploy.regression.suite.values import Check

# Passed to `tvmdeploy.compile` under these names. A new option needs only its line here.
COMPILE_KEYS: dict[str, Check] = {
    "input_shapes": values.shapes,
    "input_values": values.constants,
    "outputs": values.texts,
    "model_format": values.text,
    "accept_conversion": values.flag,
    "mixed_precision": values.flag,
    "weight_dtype": values.choice(WEIGHT_DTYPES),
    "quantize": values.choice(["int4", "int8"]),
    "context": values.whole(2, 1 << 30),
    "calibration": values.path,
    "target": values.target,
    "cross_compiler": values.program,
    "cross_compiler_options": values.text,
    "tuning_records": values.file,
    "opt_level": values.whole(0, MAX_OPT_LEVEL),
    "disabled_pass": values.passes,
    "pass_config": values.options,
    "pin_cpu": values.texts,
    "cpu_fallback": values.flag,
    "precompile": values.flag,
}
OPENCL_COMPILE_KEYS = ("pin_cpu", "cpu_fallback", "precompile")

# The fields of a Case.
RUN_KEYS: dict[str, Check] = {
    "model": values.model,
    "package": values.path,
    "on": values.where,
    "ssh_config": values.file,
    "device": values.processor,
    "threads": values.whole(1, 1024),
    "cpus": values.cpus,
    "opencl_library": values.text,
    "opencl_device": values.text_or_index,
    "inputs": values.file,
    "dims": values.dims,
    "fill_mode": values.choice(FILL_MODES),
    "expected_outputs": values.file,
    "prompt_tokens": values.whole(1),
    "new_tokens": values.whole(1),
}
# Each kind of case ignores the other kind's keys where it inherits them.
GENERATIVE_KEYS = ("context", "prompt_tokens", "new_tokens")
ORDINARY_KEYS = (
    *("dims", "fill_mode", "expected_outputs"),
    *("input_shapes", "input_values", "outputs", "calibration"),
)

# Each budget's metric, and how many of the metric's units are in one of the key's.
BUDGETS = {
    "median_ms": ("median_ms", 1),
    "p90_ms": ("p90_ms", 1),
    "p99_ms": ("p99_ms", 1),
    "load_ms": ("load_ms", 1),
    "first_run_ms": ("first_run_ms", 1),
    "peak_memory_mb": ("peak_rss_bytes", 1_000_000),
    "package_mb": ("package_bytes", 1_000_000),
}
# Lower limits, by the phase that each is for.
RATE_BUDGETS = {phase: f"{phase}_tokens_per_s" for phase in PHASES}

SETTING_KEYS: dict[str, Check] = {
    "min_change_percent": values.number(),
    "launches": values.whole(3, 1000),
    "warmup": values.whole(0),
    "runs": values.whole(1),
    "max_temperature_c": values.number(),
    "cooldown_s": values.number(zero=True),
    "timeout_s": values.number(),
    "compile_timeout_s": values.number(),
    "lock_timeout_s": values.number(zero=True),
    "keep_packages": values.whole(1),
}

CASE_KEYS: dict[str, Check] = {"name": values.text, **RUN_KEYS, **COMPILE_KEYS}
_BUDGET_KEYS: dict[str, Check] = dict.fromkeys([*BUDGETS, *RATE_BUDGETS.values()], values.number())
_HOMES = {
    **dict.fromkeys(CASE_KEYS, "a [[case]] or [defaults]"),
    **dict.fromkeys(SETTING_KEYS, "[settings]"),
    **dict.fromkeys(_BUDGET_KEYS, "a case's budgets, as in budgets = { median_ms = 20 }"),
    "version": "the file's first line, above every table",
}

# Stands for a value that was refused, so that it causes no further faults.
REFUSED: Any = object()


def is_table(source: Source, place: Place, value: Any) -> bool:
    if not isinstance(value, dict):
        source.fault(place, "this must be a table, written as [name] or as { key = value }.")
    return isinstance(value, dict)


def unknown_key(source: Source, place: Place, known: list[str]) -> None:
    key = str(place[-1])
    if key in _HOMES:
        source.fault(place, f"this key belongs in {_HOMES[key]}.")
    else:
        source.fault(place, f"unknown key. {suggest(key, known)}")


def read_settings(source: Source, table: Any) -> dict[str, Any]:
    return _read_table(source, ("settings",), table, SETTING_KEYS, can_unset=False)


def read_options(source: Source, place: Place, table: Any) -> dict[str, Any]:
    """The options in a case or the defaults. One that is set to false comes back as None."""
    if not is_table(source, place, table):
        return {}
    plain = {key: value for key, value in table.items() if key != "budgets"}
    read = _read_table(source, place, plain, CASE_KEYS, others=("budgets", "matrix"))
    if "budgets" in table:
        read["budgets"] = _read_table(source, (*place, "budgets"), table["budgets"], _BUDGET_KEYS)
    if read.get("model") and read.get("package"):
        source.fault((*place, "package"), "there is a model too. Keep one of them.")
    return read


def _read_table(
    source: Source,
    place: Place,
    table: Any,
    checks: Mapping[str, Check],
    *,
    others: tuple[str, ...] = (),
    can_unset: bool = True,
) -> dict[str, Any]:
    read: dict[str, Any] = {}
    for key, value in table.items() if is_table(source, place, table) else ():
        if key not in checks:
            unknown_key(source, (*place, key), [*checks, *others])
            read[key] = REFUSED
        elif value is False and can_unset:
            read[key] = None
        else:
            try:
                read[key] = checks[key](value, source.folder)
            except Error as error:
                source.fault((*place, key), str(error))
                read[key] = REFUSED
    return read
