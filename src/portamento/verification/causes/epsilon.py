"""A norm has another epsilon."""

import math

from portamento.model import Overrides, Runner
from portamento.verification.pairing import Pair
from portamento.verification.suspect import Finding, Suspect

_USUAL = (1e-5, 1e-6, 1e-12, 1e-3, 1e-8, 1e-4, 1e-7, 1e-2, 1e-1, 0.0)


def _epsilon(runner: Runner, layer: str) -> tuple[str, float] | None:
    found = runner.settings(layer).items()
    return next(((key, float(value)) for key, value in found if "eps" in key and type(value) in (int, float)), None)


def _mistake(suspect: Suspect, pair: Pair) -> tuple[str, float, float] | None:
    """The port's attribute, its right value, and the one that it has."""
    reference, port = _epsilon(suspect.reference, pair.reference), _epsilon(suspect.port, pair.port)
    if reference and port and not math.isclose(reference[1], port[1], rel_tol=1e-6):
        return port[0], reference[1], port[1]
    return None


def norm_epsilon(suspect: Suspect) -> Finding | None:
    return _everywhere(suspect) or _here(suspect)


def _everywhere(suspect: Suspect) -> Finding | None:
    """One epsilon is usually wrong in every norm, each by too little to fail, until the errors add up."""
    so_far = [*suspect.earlier[::-1], suspect.victim]
    wrong = {pair: mistake for pair in so_far if (mistake := _mistake(suspect, pair))}
    if not wrong:
        return None
    mistakes = set(wrong.values())
    wrong |= {pair: mistake for pair in suspect.pairs if (mistake := _mistake(suspect, pair)) in mistakes and mistake}
    if not suspect.mends(Overrides(settings={pair.port: {key: right} for pair, (key, right, _) in wrong.items()})):
        return None
    first, (_, right, used) = next(iter(wrong.items()))
    evidence = f"The port uses {used:.3g}. With {right:.3g}, in {len(wrong)} of its norms, the error goes."
    return Finding("norm epsilon", f"Set the epsilon to {right:.3g}: frameworks' defaults differ.", evidence, first)


def _here(suspect: Suspect) -> Finding | None:
    """Where only one side shows its epsilon."""
    pair = suspect.culprit
    reference, port = _epsilon(suspect.reference, pair.reference), _epsilon(suspect.port, pair.port)
    if port and not reference:
        for value in _USUAL:
            if value != port[1] and suspect.mends(Overrides(settings={pair.port: {port[0]: value}})):
                evidence = f"The port uses {port[1]:.3g}. With {value:.3g} the error goes."
                return Finding(
                    "norm epsilon", f"Set the epsilon to {value:.3g}: frameworks' defaults differ.", evidence
                )
    elif reference and not port:
        for value in _USUAL:
            if value != reference[1] and suspect.reproduces(
                Overrides(settings={pair.reference: {reference[0]: value}})
            ):
                evidence = f"With an epsilon of {value:.3g}, the reference gives what the port does."
                return Finding(
                    "norm epsilon", f"Set the epsilon to {reference[1]:.3g}: frameworks' defaults differ.", evidence
                )
    return None
