"""A case as lines for a terminal."""

from collections.abc import Iterator, Sequence

from tvmdeploy.extents import show_dims
from tvmdeploy.verification.accuracy import costliest
from tvmdeploy.verification.cases import Case

_MOST_COSTLY_NODES = 3


def case_lines(case: Case, kernels_checked: bool) -> Iterator[str]:
    sizes = f" at {show_dims(case.dims)}" * bool(case.dims)
    yield f"{case.name.removesuffix(sizes)}{sizes}: {'passed' if case.passed else 'FAILED'}"
    is_compared = kernels_checked or not (case.passed or case.shortfall)
    if is_compared:
        yield from _table(
            ("Output", "Max abs", "Max rel", "Cosine", "Top-1", "Top-5", "Differing"),
            [
                (
                    each.name,
                    _shown(each.max_abs_error, ".2e"),
                    _shown(each.max_rel_error, ".2e"),
                    _shown(each.cosine, ".7f"),
                    _shown(each.top_1, ".1%"),
                    _shown(each.top_k, ".1%"),
                    f"{each.differing}/{max(each.actual.size, each.expected.size)}",
                )
                for each in case.outputs
            ],
        )
    yield from _table(
        ("Against float32", "RMS error", "SQNR (dB)", "Cosine", "Top-1", "Top-5"),
        [
            (
                each.name,
                _shown(each.rms_error, ".2e"),
                _shown(each.sqnr_db, ".1f"),
                _shown(each.cosine, ".7f"),
                _shown(each.top_1 if each.equal is None else each.equal, ".1%"),
                _shown(each.top_k, ".1%"),
            )
            for each in case.loss
        ],
    )
    yield from _table(
        ("Node", "Kernel", "Stored as", "SQNR (dB)", "Own SQNR", "At outputs"),
        [
            (
                n.node,
                n.kernel,
                n.dtype,
                *(_shown(db, ".1f") for db in (n.sqnr_db, n.own_sqnr_db, n.output_sqnr_db)),
            )
            for n in case.node_loss
        ],
    )
    if worst := costliest(case.node_loss)[:_MOST_COSTLY_NODES]:
        listed = ", ".join(f"{each.node!r} ({each.output_sqnr_db:.1f} dB)" for each in worst)
        yield f"  The nodes that cost most are {listed}."
    if (is_compared or case.shortfall) and (explanation := case.explanation()):
        yield f"  {explanation}"


def _shown(figure: float | None, style: str) -> str:
    return "-" if figure is None else format(figure, style)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    cells = [[c if c.isprintable() else repr(c) for c in row] for row in (headings, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for name, *figures in cells if rows else ():
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, figures, widths[1:])])
