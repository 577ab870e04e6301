"""Stores one copy of each weight for all the variants of a package, in its plain size.

A kernel reads that copy in place if it has, or can take at little cost, the stored layout.
Otherwise its own form of the weight is derived when its variant is loaded.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from tvmdeploy.backends.backend import Backend
from tvmdeploy.backends.cpu.deriving import Combine, Derivation, Rearrange
from tvmdeploy.backends.cpu.strassen_packing import StrassenSums, SumForStrassen
from tvmdeploy.backends.packing import Combined, Layout, Packed, Packing, Part
from tvmdeploy.backends.processor import Processor
from tvmdeploy.backends.size_range import at_ample_sizes
from tvmdeploy.backends.template import Kernel, Template
from tvmdeploy.compiler.planning.weights import identity
from tvmdeploy.compiler.steps import Call, DerivingCall
from tvmdeploy.compiler.views import Block, Region

# A copy of a weight this small is about as long as the step that would derive it.
_TINY_BYTES = 1024
# Reading in place saves time at load and memory, which is worth this factor on a kernel's estimate.
_MAX_SLOWDOWN = 1.02
_SAMPLES = 61


class _Home(NamedTuple):
    """Where some matrices are stored."""

    data: np.ndarray
    start: int  # in bytes
    layout: Layout


@dataclass(eq=False)
class _Matrices:
    """Equal matrices, with the packings that kernels want of them."""

    array: np.ndarray
    packings: set[Packing] = field(default_factory=set)
    home: _Home | None = None


class _Use(NamedTuple):
    call: Call
    position: int  # among its reads
    packed: Packed
    matrices: tuple[_Matrices, ...]  # of each part
    deriver: Backend

    def give(self, region: Region) -> None:
        region.block.device = self.call.reads[self.position].block.device
        self.call.reads[self.position] = region

    @property
    def can_be_stored(self) -> bool:
        """Whether it is no larger than its matrices, and leaves other packings a source."""
        return all(
            isinstance(packing, Layout)
            or (len(each.packings) == 1 and not isinstance(packing, Combined))
            for each, (_, packing) in zip(self.matrices, self.packed.parts, strict=True)
        )


def share_weights(variants: Iterable[tuple[Sequence[Call], Backend]]) -> None:
    """Gives every packed weight its data or its derivations.

    Earlier variants decide the stored layouts. Each comes with the back end that derives for it.
    """
    index = _Index()
    uses = [
        _Use(call, position, packed, tuple(map(index.add, packed.parts)), deriver)
        for calls, deriver in variants
        for call in calls
        for position, region in enumerate(call.reads)
        if (packed := region.block.packed)
    ]
    stored: dict[tuple[Any, ...], np.ndarray] = {}
    for use in sorted(uses, key=lambda use: not use.can_be_stored):
        key = (use.matrices, tuple(part.packing for part in use.packed.parts), use.packed.dtype)
        is_new = use.can_be_stored and not any(each.home for each in use.matrices)
        is_tiny = sum(part.nbytes for part in use.packed.parts) <= _TINY_BYTES
        if key in stored or is_new or is_tiny or not (_read_in_place(use) or _derive(use)):
            if key not in stored:
                stored[key] = _store(use)
            use.give(Block.holding(stored[key]).whole)


class _Index:
    """Each variant is lowered by itself, so equal matrices are found by their content."""

    def __init__(self) -> None:
        self._similar: dict[tuple[Any, ...], list[_Matrices]] = defaultdict(list)

    def add(self, part: Part) -> _Matrices:
        array = part.matrices
        sample = array.flat[:: max(array.size // _SAMPLES, 1) | 1].tobytes()
        similar = self._similar[part.packing.layout.shape, array.dtype, sample]
        found = next((each for each in similar if _is_equal(each.array, array)), None)
        if found is None:
            similar.append(found := _Matrices(array))
        found.packings.add(part.packing)
        return found


def _is_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if identity(first) == identity(second):
        return True
    first, second = sorted((first, second), key=np.ndim)  # Splitting an axis copies nothing.
    bits = f"u{first.itemsize}"
    return np.array_equal(first.reshape(second.shape).view(bits), second.view(bits))


def _store(use: _Use) -> np.ndarray:
    data, start = np.asarray(use.packed), 0
    for each, part in zip(use.matrices, use.packed.parts, strict=True):
        if each.home is None and isinstance(part.packing, Layout):
            each.home = _Home(data, start, part.packing)
        start += part.nbytes
    return data


def _read_in_place(use: _Use) -> bool:
    if not all(each.home for each in use.matrices) or not use.can_be_stored:
        return False
    region = _stored_region(use.packed, use.matrices) or _reconfigure(use)
    if region is not None:
        use.give(region)
    return region is not None


def _reconfigure(use: _Use) -> Region | None:
    """Gives the call a configuration that reads the stored copy, if one is about as fast."""
    call, kernel = use.call, use.call.kernel
    if not isinstance(kernel, Kernel) or call.backend is None or call.plain_weight is None:
        return None
    if call.device != "cpu":  # its weights are copied at load in any case
        return None
    for config in _as_fast(kernel.template, kernel.config, call.backend.processor):
        packed = kernel.template.pack(config, call.plain_weight)
        if not isinstance(packed, Packed) or len(packed.parts) != len(use.matrices):
            continue
        region = _stored_region(packed, use.matrices)
        pairs = zip(packed.parts, use.packed.parts, strict=True)
        if region and all(_is_equal(new.matrices, old.matrices) for new, old in pairs):
            inputs = (*kernel.inputs[:-1], region.argument)
            call.kernel = replace(kernel, config=config, inputs=inputs)
            return region
    return None


@lru_cache(maxsize=1024)
def _as_fast(template: Template[Any, Any], config: Any, processor: Processor) -> list[Any]:
    """The configurations that can replace it in a finished plan, the fastest first."""
    cases = dict.fromkeys([template, at_ample_sizes(template)])

    def cycles(each: Any) -> float:
        return float(math.prod(c.estimate(each, processor) for c in cases) ** (1 / len(cases)))

    def needs(each: Any) -> tuple[Any, ...]:
        return template.scratch(each), template.extensions(each)

    costs = {each: cycles(each) for each in template.estimated_configs(processor)}
    limit = _MAX_SLOWDOWN * cycles(config)
    close = (each for each in costs if costs[each] <= limit and needs(each) == needs(config))
    return sorted(close, key=costs.__getitem__)


def _stored_region(packed: Packed, matrices: Sequence[_Matrices]) -> Region | None:
    """Where the stored copy holds just this."""
    homes = [each.home for each in matrices if each.home]
    data, start, _ = homes[0]
    end = start
    for part, home in zip(packed.parts, homes, strict=True):
        is_same = isinstance(part.packing, Layout) and part.packing.is_same(home.layout)
        if not (is_same and home.data is data and home.start == end):
            return None
        end += part.nbytes
    if data.dtype != packed.dtype or start % data.itemsize:
        return None
    return Region(Block.holding(data), start // data.itemsize, packed.size)


def _derive(use: _Use) -> bool:
    """False if no kernel can derive some part."""
    pairs = list(zip(use.matrices, use.packed.parts, strict=True))
    chains = [_chain(each.home.layout if each.home else None, part) for each, part in pairs]
    if not all(chains):
        return False
    start, weight = 0, Block.to_hold(use.packed).whole
    use.give(weight)
    for chain, (each, part) in zip(chains, pairs, strict=True):
        if each.home is None:
            each.home = _Home(part.packing.layout.pack(part.matrices), 0, part.packing.layout)
        item_bytes = part.matrices.itemsize
        source: np.ndarray | None = each.home.data
        offset = each.home.start // item_bytes
        for step in chain:
            is_last = step is chain[-1]
            target = start // np.dtype(part.dtype).itemsize if is_last else 0
            derivation = DerivingCall(
                step.template.kernel,
                use.deriver,
                [],
                [weight],
                use.call.sources,
                step.template.name,
                constants=(source, *step.constants),
                values={**step.values, "source": offset, "target": target},
                scratch_bytes=0 if is_last else part.packing.layout.size * item_bytes,
            )
            use.call.derivations.append(derivation)
            source, offset = None, 0
        start += part.nbytes
    return True


def _chain(stored: Layout | None, part: Part) -> list[Derivation]:
    """The steps that make `part`, or none. Matrices not yet stored will be as suits it."""
    (matrices, packing), layout = part, part.packing.layout
    steps: list[Derivation | None] = []
    if isinstance(packing, Layout) or not layout.is_same(stored or layout):
        steps.append(Rearrange.between(stored or layout, layout, matrices.itemsize))
    match packing:
        case Layout():
            pass
        case Combined(factors=factors, dtype=dtype):
            table = np.array(factors, np.float32)
            steps.append(Combine.of(layout, table, matrices.dtype.name, dtype))
        case StrassenSums():
            steps.append(SumForStrassen.of(layout, matrices))
        case _:
            return []
    return [step for step in steps if step] if all(steps) else []
