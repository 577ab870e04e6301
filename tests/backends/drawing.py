"""What the property tests of the templates share."""

import contextlib
import random
from unittest import mock

from hypothesis import strategies as st

from tvmdeploy.backends.template import Template

# Around the widths of vectors and tiles, where tails begin.
awkward = st.sampled_from([1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33, 49, 64, 65, 100, 130])
seeds = st.integers(0, 2**16)


@contextlib.contextmanager
def any_config(seed):
    """Use a random configuration of each template, or the default one for even seeds."""

    def pick(template, machine):
        return random.Random(seed).choice(list(template.configs(machine)))

    with contextlib.ExitStack() as patches:
        for kind in _choosers(Template) if seed % 2 else []:
            patches.enter_context(mock.patch.object(kind, "default_config", pick))
        yield


def _choosers(kind):
    """The templates that choose their default in a way of their own."""
    own = {kind} if "default_config" in vars(kind) else set()
    return own.union(*map(_choosers, kind.__subclasses__()))


def window_attributes(draw, rank, *, padding_below_kernel=False):
    """The attributes of a convolution or a pool, and a spatial shape that its window fits into."""

    def per_axis(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    kernel, strides, dilations = per_axis(1, 5 if rank < 3 else 3), per_axis(1, 3), per_axis(1, 2)
    pads = per_axis(0, 3) + per_axis(0, 3)
    if padding_below_kernel:
        pads = [min(pad, taps - 1) for pad, taps in zip(pads, kernel * 2, strict=True)]
    extra = per_axis(0, {1: 70, 2: 18, 3: 5}[rank])
    spatial = [(k - 1) * d + 1 + n for k, d, n in zip(kernel, dilations, extra, strict=True)]
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
    return attributes, spatial


def finish(net, draw, value, shape):
    """No epilogue, a light one with a residual, or a costly one."""
    kind = draw(st.sampled_from(["none", "residual", "costly"]))
    if kind == "residual":
        return net.op("Relu", net.op("Add", value, net.random(*shape)))
    return net.op("Gelu", value) if kind == "costly" else value
