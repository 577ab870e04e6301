"""The kinds of target, their options, and the presets."""

from typing import Any

from tvmdeploy.errors import UsageError

Options = dict[str, Any]

_COMMON = {"keys": list, "tag": str, "device": str, "model": str, "libs": list}
FAST_MATH = (
    "fast-math",
    *(f"fast-math-{part}" for part in ("nnan", "ninf", "nsz", "arcp", "contract", "reassoc")),
)
OPENCL_LIMITS = (
    "max_threads_per_block",
    "max_num_threads",
    "max_shared_memory_per_block",
    "thread_warp_size",
    "max_function_args",
    "texture_spatial_limit",
    "texture_depth_limit",
    "image_base_address_alignment",
)
# Under TVM's names and with TVM's types.
OPTION_TYPES: dict[str, dict[str, type]] = {
    "llvm": {
        **dict.fromkeys(("mtriple", "mcpu", "mfloat-abi", "mabi", "jit"), str),
        **dict.fromkeys(("mattr", "cl-opt"), list),
        **dict.fromkeys(("opt-level", "num-cores", "vector-width"), int),
        **dict.fromkeys(FAST_MATH, bool),
        **_COMMON,
    },
    "opencl": {**dict.fromkeys(OPENCL_LIMITS, int), **_COMMON},
}
# TVM has these for its vulkan kind only.
OPENCL_TYPES = ("supports_float16", "supports_int64")
_ADDED_TYPES: dict[str, dict[str, type]] = {"opencl": dict.fromkeys(OPENCL_TYPES, bool)}

# The key that a preset adds, unless -mcpu or -mattr makes it the target of one CPU.
PORTABLE = "portable"
PRESETS: dict[str, Options] = {
    "android-arm64": {"mtriple": "aarch64-linux-android"},
    "android-armv7": {"mtriple": "armv7-linux-androideabi"},
    "android-x86-64": {"mtriple": "x86_64-linux-android", "mcpu": "x86-64-v2"},
    "linux-arm64": {"mtriple": "aarch64-linux-gnu"},
    "linux-armv7": {"mtriple": "armv7-linux-gnueabihf"},
    "linux-x86-64": {"mtriple": "x86_64-linux-gnu"},
    "raspberry-pi-3": {"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a53"},
    "raspberry-pi-4": {"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a72"},
    "raspberry-pi-5": {"mtriple": "aarch64-linux-gnu", "mcpu": "cortex-a76"},
}

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_DESCRIPTIONS = {str: "a name", list: "a list", int: "a whole number", bool: "true or false"}


def typed_option(kind: str, name: str, value: object) -> Any:
    """Checks an option from text or JSON, and gives it the type that it has in TVM."""
    types = OPTION_TYPES[kind] | _ADDED_TYPES.get(kind, {})
    wanted = types.get(name)
    if wanted is None:
        raise UsageError(
            f"the target kind {kind} has no option {name!r}. Use one of: {', '.join(types)}."
        )
    if wanted is bool:
        value = _BOOLEANS.get(str(value).lower(), value)
    elif wanted is int and isinstance(value, str) and value.isdecimal():
        value = int(value)
    elif wanted is list and isinstance(value, str):
        value = [item.strip() for item in value.split(",")] if value else []
    is_mixed = isinstance(value, list) and not all(isinstance(item, str) for item in value)
    if type(value) is not wanted or is_mixed:
        found = "no value" if value is True else repr(value)
        raise UsageError(
            f"the target's option -{name} has {found}. Give it {_DESCRIPTIONS[wanted]}."
        )
    return value
