"""TVM's named targets. TVM is loaded only when a target really is such a name."""

import json
from typing import Any


def find_tag(name: str) -> dict[str, Any] | None:
    """A target such as raspberry-pi/4b-aarch64."""
    import tvm

    tagged = tvm.target.list_tags().get(name)
    return None if tagged is None else json.loads(str(tagged))
