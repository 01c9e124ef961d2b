"""What a verification tried, and what it did not."""

from collections.abc import Collection, Sequence

from portamento.errors import PortamentoError
from portamento.model import VARIATIONS, Variation
from portamento.verification.layers import Comparison
from portamento.verification.probe import Probe
from portamento.verification.recording import NO_LAYERS, is_output
from portamento.verification.runs import Replay, Run
from portamento.verification.streaming import stream_coverage
from portamento.verification.timing import is_constant, main_input
from portamento.verification.verdict import Coverage, Skipped

_NONE_MADE = {
    "length": "no other length was found that the reference takes",
    "batch": "the reference takes no other batch",
    "level": "the main input is not a signal",
    "state": "no input is a state at rest",
    "repeat": "no second call could be made",
}
_NONE_FOR_A_STREAM = {
    "length": "no longer stream is cheap and taken by the reference",
    "batch": "the reference, or the port's states, take no other batch",
    "state": "a stream starts from zero states, and makes its own",
}


def coverage_of(comparisons: Sequence[Comparison], probe: Probe, unreached: Sequence[str]) -> Coverage:
    """The first comparison is that of the model's main network."""
    main = comparisons[0]
    vary = probe.vary
    cases = [run.case for comparison in comparisons for run in comparison.port_runs.values()]
    tried = {case.variation for case in cases if case.variation in vary or not case.excerpt}
    skipped = [one for comparison in comparisons for one in comparison.skipped]
    for variation in VARIATIONS:
        if variation not in tried and all(one.variation != variation for one in skipped):
            skipped.append(Skipped(variation, "", probe.left_out.get(variation) or _why_not(variation, main, vary)))
    lengths = [run.case.length for run in main.port_runs.values() if run.case.length]
    return Coverage(
        shortest_input=min(lengths, default=None),
        longest_input=max(lengths, default=None),
        variations=[variation for variation in VARIATIONS if variation in tried],
        skipped=skipped,
        outputs_left_out=[name for comparison in comparisons for name in comparison.outputs_left_out()],
        weights_unreached=list(unreached),
        outputs_only=[name for comparison in comparisons for name in _outputs_only(comparison)],
        windowed=list(dict.fromkeys(case.window_of for case in cases if case.window_of)),
        stream=stream_coverage(main),
    )


def _outputs_only(comparison: Comparison) -> list[str]:
    def unheard(run: Run) -> bool:
        stored_without_layers = comparison.layer_pairs and run.values and all(map(is_output, run.values))  # in a trace
        return run.layers == NO_LAYERS or bool(stored_without_layers)

    return [
        name
        for name, port in comparison.port_runs.items()
        if (unheard(port) or unheard(comparison.reference_runs[name])) and name not in comparison.searched
    ]


def _why_not(variation: Variation, main: Comparison, vary: Collection[Variation]) -> str:
    if variation not in vary:
        return "it is not in --vary"
    if main.failure:
        return "the port had failed before"
    if isinstance(main.reference, Replay) or isinstance(main.port, Replay):
        return "the trace has no such case"
    return (_NONE_MADE | _NONE_FOR_A_STREAM if stream_coverage(main) else _NONE_MADE)[variation]


def require_a_signal(comparison: Comparison) -> None:
    """A trace can hold nothing but silence, and then no signal can be added."""
    mains = (run.case.inputs[main_input(run.case.inputs, {})] for run in comparison.port_runs.values())
    if not comparison.failure and all(values.size > 1 and is_constant(values) for values in mains):
        raise PortamentoError(
            "the only inputs that both models take are constant, and that proves nothing",
            "Give inputs with a signal in them, and make any trace again from those.",
        )
