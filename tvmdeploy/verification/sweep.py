"""Comparing a package on seeded inputs, at several sizes if it has open dimensions."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from numpy.typing import ArrayLike

from tvmdeploy.extents import show_dims
from tvmdeploy.package import Package
from tvmdeploy.package.dimensions import sizes_set_by, still_open
from tvmdeploy.package.inputs import check_names, input_shapes_of
from tvmdeploy.verification.cases import SEEDED, WITH_ZEROS, Case, judge
from tvmdeploy.verification.model import Arrays
from tvmdeploy.verification.references import CannotRunError, Reference
from tvmdeploy.verification.seeding import Seeded, Seeder
from tvmdeploy.verification.subject import Subject
from tvmdeploy.verification.tolerance import Tolerance
from tvmdeploy.verification.trial_sizes import Kind, Sizes, TrialSizes

_log = logging.getLogger(__name__)


class Sweep:
    """Creating one runs the reference, and raises CannotRunError if it runs at no size.

    `stated` sizes hold in every case. `typical` is the case to measure a loss on, once all ran.
    """

    def __init__(self, seeder: Seeder, package: Package, stated: Mapping[str, int]) -> None:
        self._seeder, model = seeder, seeder.reference.model
        self._sizes = _trial_sizes(package, stated)
        if model.is_reduced or model.is_quantized:
            self._sizes.compares_kernels()
        # A package that is judged by its loss alone gets only typical inputs.
        self._kinds = [Kind.TYPICAL] if model.lacks_quantization else list(Kind)
        self._first = _first_that_runs(seeder, {}, self._sizes, self._kinds[0])
        self.typical: Case | None = None

    def cases(
        self,
        subject: Subject,
        strict: Tolerance | None = None,
        announce: Callable[[str], object] = _log.info,
    ) -> Iterator[Case]:
        """They end with the first that fails."""
        reference, passed = self._seeder.reference, []
        for number, kind in enumerate(self._kinds):
            if (seeded := self._next(kind, number) if number else self._first) is None:
                continue
            announce(name := _named(SEEDED, seeded.sizes))
            is_large = number > 0 and self._sizes.is_large(seeded.sizes)
            case = judge(
                name, subject, reference, seeded.inputs, seeded.outputs, strict, is_large=is_large
            )
            if kind is not Kind.LARGER:
                self.typical = case
            yield case
            if not case.passed:
                return
            self._sizes.note_run(seeded.sizes, subject.symbols)
            if case.by_kernel or case.note:
                self._sizes.compares_kernels()
            passed.append(seeded)
        # The smallest sizes seldom have room for zeros, and the largest cost most.
        with_zeros = map(self._seeder.zeroed, passed[1:3] or passed)
        if not reference.model.lacks_quantization and (
            zeroed := next(filter(None, with_zeros), None)
        ):
            announce(name := _named(WITH_ZEROS, zeroed.sizes))
            yield judge(name, subject, reference, zeroed.inputs, zeroed.outputs, strict)

    def _next(self, kind: Kind, number: int) -> Seeded | None:
        try:
            return _search(self._seeder, {}, self._sizes.suggestions(kind), number)
        except (CannotRunError, MemoryError) as error:
            _log.info("no %s size is compared: %s", kind.value, error)
            return None


def completed(
    seeder: Seeder, package: Package, given: Mapping[str, ArrayLike], stated: Mapping[str, int]
) -> Seeded:
    """`given` with seeded values for the other inputs, at stated or else typical sizes."""
    check_names(package.inputs, given)
    found = sizes_set_by(package.inputs, input_shapes_of(given))
    sizes = _trial_sizes(package, still_open(stated, found) | found)
    return _first_that_runs(seeder, given, sizes, Kind.TYPICAL)


def judge_seeded(subject: Subject, reference: Reference, given: Arrays) -> tuple[Case, list[Case]]:
    """The case that fails, or else that of `given` or of the typical sizes; and all that ran."""
    seeder, package, cases = Seeder(reference), subject.package, []
    main = None
    if given:
        sample = completed(seeder, package, given, {})
        cases.append(main := judge(SEEDED, subject, reference, sample.inputs, sample.outputs))
        if main.passed and not sample.sizes and (zeroed := seeder.zeroed(sample)):
            cases.append(judge(WITH_ZEROS, subject, reference, zeroed.inputs, zeroed.outputs))
    if main is None or (main.passed and main.dims):
        try:
            sweep = Sweep(seeder, package, {})
        except CannotRunError:
            if main is None:
                raise
        else:
            cases += sweep.cases(subject)
            main = main or sweep.typical
    assert main is not None
    return (main if cases[-1].passed else cases[-1]), cases


def sizes_compared(cases: Sequence[Case]) -> str:
    """As in "(batch, n) = (1, 1), (3, 39)". Empty for fixed shapes."""
    if not (names := list(cases[0].dims)):
        return ""
    rows = [names, *dict.fromkeys(tuple(case.dims[name] for name in names) for case in cases)]
    first, *others = (
        ", ".join(map(str, row)).join("()" if names[1:] else ("", "")) for row in rows
    )
    return f"{first} = {', '.join(others)}"


def _trial_sizes(package: Package, pinned: Mapping[str, int]) -> TrialSizes:
    method = package.methods[0]
    variant = next((v for v in method.variants if not v.unknown_features), method.variants[0])
    return TrialSizes(method, variant.plan, pinned)


def _first_that_runs(
    seeder: Seeder, given: Mapping[str, ArrayLike], sizes: TrialSizes, kind: Kind
) -> Seeded:
    def suggestions() -> Iterator[Sizes]:
        tried = []
        for each in dict.fromkeys([kind, Kind.SMALLEST]):
            for suggested in sizes.suggestions(each):
                if suggested not in tried:
                    tried.append(suggested)
                    yield suggested
        # If the reference runs where the package refuses to, that has to show.
        if sizes.typical() not in tried:
            yield sizes.typical()

    seeded = _search(seeder, given, suggestions(), 0, may_grow=kind is Kind.SMALLEST)
    assert seeded is not None
    return seeded


def _search(
    seeder: Seeder,
    given: Mapping[str, ArrayLike],
    suggestions: Iterable[Sizes],
    number: int,
    *,
    may_grow: bool = False,
) -> Seeded | None:
    """At the first sizes that the reference accepts. None if there are none to try.

    With `may_grow`, sizes where it is not defined, as a variance of one element is not, give way
    to one of the next two.
    """
    flawed: list[Seeded] = []
    refusal = None
    for sizes in suggestions:
        try:
            seeded = seeder.complete(given, sizes, number)
        except CannotRunError as error:
            _log.info("at %s, %s", show_dims(sizes) or "its fixed sizes", error)
            refusal = error
            continue
        if not (may_grow and seeded.flaws):
            return seeded
        flawed.append(seeded)
        if flawed[2:]:
            break
    if refusal and not flawed:
        raise refusal
    return next(iter(flawed), None)


def _named(name: str, sizes: Sizes) -> str:
    return f"{name} at {show_dims(sizes)}" if sizes else name
