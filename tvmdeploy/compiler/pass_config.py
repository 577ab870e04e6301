"""The options of TVM's own passes that a user may set."""

from collections.abc import Mapping
from typing import Any

import tvm

from tvmdeploy.errors import UsageError

# The others have no effect here, or break what the runner assumes about a kernel.
_SWITCHES = ("disable_vectorize", "disable_cse_tir")
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def pass_context(config: Mapping[str, object]) -> Any:
    """TVM has renamed `tir` to `tirx`, so keys may begin with either."""
    options = {}
    for key, value in config.items():
        scope, _, name = key.partition(".")
        if scope not in ("tir", "tirx") or name not in _SWITCHES:
            reason = ": TVM no longer has Relay (see --disabled-pass)" if scope == "relay" else ""
            valid = ", ".join(f"tir.{switch}" for switch in _SWITCHES)
            raise UsageError(f"cannot set the pass option {key!r}{reason}. Choose among {valid}.")
        if str(value).lower() not in _TRUTH:
            raise UsageError(f"the pass option {key} is {value!r}. Give true or false.")
        options[f"tirx.{name}"] = _TRUTH[str(value).lower()]
    return tvm.transform.PassContext(config=options)
