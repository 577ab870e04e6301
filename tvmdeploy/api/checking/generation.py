"""Compares a new package that generates tokens with ONNX Runtime."""

import functools

from tvmdeploy.api.checking.self_check import (
    NO_VERIFY,
    CannotCheckError,
    PlanCheck,
    blaming_plan,
    plan_name,
)
from tvmdeploy.errors import CheckError, Error, InputError
from tvmdeploy.frontend.generative.loss import measure_loss
from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.verification.generation.judging import judge_trials, precision_name
from tvmdeploy.verification.generation.trials import Trial, seeded_trials
from tvmdeploy.verification.references import ONNX_RUNTIME
from tvmdeploy.verification.subject import Subject
from tvmdeploy.verification.tolerance import MAX_KL_DIVERGENCE


class GenerationCheck:
    """The counterpart of `ReferenceCheck`."""

    def __init__(self, model: GenerativeModel) -> None:
        self._model = model

    @functools.cached_property
    def _trials(self) -> list[Trial]:
        try:
            return seeded_trials(self._model, fills_context=False)
        except InputError as error:
            raise CannotCheckError(str(error)) from error

    def check(
        self, subject: Subject, place: str = "", excused: tuple[type[Error], ...] = ()
    ) -> PlanCheck:
        name, trials = plan_name(subject, self._model.origin), self._trials
        with blaming_plan(name, place, excused), subject.generator() as generator:
            cases = judge_trials(trials, generator, precision_name(self._model, subject.package))
        if case := next((each for each in cases if not each.passed), None):
            raise CheckError(
                f"{name} does not match {ONNX_RUNTIME}{place} on {case.name}. "
                f"{case.explanation()} Please report this. {NO_VERIFY}"
            )
        largest = max(output.max_abs_error or 0.0 for case in cases for output in case.outputs)
        summary = (
            f"Checked against {ONNX_RUNTIME}{place}, over prefill, decoding and a rewind: "
            f"largest error of a logit {largest:.2g}."
        )
        if self._model.unquantized is None:
            return PlanCheck(True, summary)
        loss = measure_loss(self._model)
        if not loss.kl_divergence <= MAX_KL_DIVERGENCE:
            raise CheckError(
                f"{name} loses too much accuracy. {loss} Use a higher precision. {NO_VERIFY}"
            )
        return PlanCheck(
            True, f"{summary} {loss}", {"loss": [{"plan": subject.name, **vars(loss)}]}
        )
