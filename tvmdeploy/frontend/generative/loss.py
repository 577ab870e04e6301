"""What quantizing costs a generative model, on text that the float model writes."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from tvmdeploy.frontend.generative.model import GenerativeModel
from tvmdeploy.frontend.generative.own_text import write_text
from tvmdeploy.frontend.generative.quantizing import CALIBRATION_SEED
from tvmdeploy.frontend.generative.reference import Reference

_TOKENS = 256


@dataclass(frozen=True)
class GenerativeLoss:
    tokens: int
    kl_divergence: float  # in nats, the mean for a token
    top_1: float  # the share of steps at which both models favour the same token
    perplexity_ratio: float  # the quantized model's over the float model's
    is_from_babble: bool = False  # a speech model is unsure of that, and so differs more

    def __str__(self) -> str:
        heard = " from synthetic babble" * self.is_from_babble
        return (
            f"Against the float model, on {self.tokens} tokens that it sampled{heard}: "
            f"KL divergence {self.kl_divergence:.2g}, the same top token {self.top_1:.0%} of the "
            f"time, perplexity {self.perplexity_ratio - 1:+.1%}."
        )


def measure_loss(model: GenerativeModel, tokens: int = _TOKENS) -> GenerativeLoss:
    """Runs `model` and `model.unquantized` on ONNX Runtime, on other text than calibration saw."""
    if model.unquantized is None:
        raise ValueError("the model was not quantized from a float one")
    quantized, figures = Reference(model), []
    for step in write_text(Reference(model.unquantized), tokens, CALIBRATION_SEED + 1):
        if step.source is not None:
            quantized.encode(step.source)
        elif step.is_first:
            quantized.reset()
        exact, rough = (
            log_softmax(logits.astype(np.float64))
            for logits in (step.logits, quantized.append(step.tokens))
        )
        possible = exact > -np.inf
        divergence = np.sum(np.exp(exact[possible]) * (exact[possible] - rough[possible]))
        surprise = exact[step.drawn] - rough[step.drawn]
        figures.append((divergence, exact.argmax() == rough.argmax(), surprise))
    divergence, agreement, surprise = np.mean(figures, 0).tolist()
    ratio, is_audio = math.exp(min(surprise, 100)), model.generation.source == "audio"
    return GenerativeLoss(tokens, divergence, agreement, ratio, is_audio)
