"""Ties an error in lowering to the model's nodes."""

import contextlib
from collections.abc import Iterator, Sequence

from tvmdeploy.errors import InputError
from tvmdeploy.graph.recorder import TooLargeError


@contextlib.contextmanager
def working_on(nodes: Sequence[str]) -> Iterator[None]:
    """A padded copy or a scratch buffer may be too large. Any other ValueError is our own bug."""
    try:
        yield
    except TooLargeError as error:
        raise InputError(
            f"cannot compile node {nodes[0]!r}: {error}. Use smaller input shapes."
        ) from error
    except Exception as error:
        error.add_note(f"While compiling {', '.join(map(repr, nodes))}")
        raise
