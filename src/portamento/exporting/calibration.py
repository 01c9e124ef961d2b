"""What a graph's layers are measured on, and what counts as their cost. Both are as they will be in `verify`."""

from dataclasses import dataclass, replace

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import PLAIN, Arrays, Artifact, Case, LoadedModel, Overrides, Runner, Tap, Task
from portamento.model.altered import Altered
from portamento.speech.calibration import spread
from portamento.tasks import SIGNAL
from portamento.verification.generated import Call, generated_audio, with_noise_settled
from portamento.verification.networks import Models
from portamento.verification.probe import Probe
from portamento.verification.probe.arrays import LONGER
from portamento.verification.probe.trying import outputs_on

_MOST_CASES = 8
_MOST_FEEDS = 64  # a stream has one for each chunk


@dataclass(frozen=True)
class Calibration:
    feeds: list[Arrays]
    """Under the graph's own names, in its order and its dtypes. A step model's are chunks, with the states they got."""
    task: Task


def _as_declared(runner: Runner, inputs: Arrays) -> Arrays:
    named = {own: inputs[name] for name, own in runner.input_names(inputs).items()}
    feed = {}
    for name, declared in runner.declared_inputs().items():
        feed[name] = np.asarray(named[name], declared.dtype, order="C")
        if declared.shape == (1,):  # it may have been given as a plain number
            feed[name] = feed[name].reshape(1)
    return feed


class _Overheard(Altered):
    def __init__(self, inner: Runner) -> None:
        super().__init__(inner)
        self.feeds: list[Arrays] = []

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        outputs = super().run(inputs, tap, overrides)
        self.feeds.append(_as_declared(self.inner, inputs))
        return outputs


def _ordinary(cases: list[Case]) -> list[Case]:
    """A longer input only repeats the given one. Padding is left out, since its frames may hold anything."""
    usual = [case for case in cases if not case.extreme and not case.excerpt and case.name != LONGER]
    alone = [case for case in usual if not case.items]
    return alone or usual


def _task(graph: LoadedModel, whole: Runner, calls: list[Call], feeds: list[Arrays]) -> Task:
    """`whole` made the calls: for a step model it takes all of a stream, and gives no states."""
    order = list(graph.runner.run(feeds[0]))
    audio = generated_audio(calls, whole.input_names(calls[0][0]), order)
    if audio is None:
        return SIGNAL
    return with_noise_settled(audio, whole, calls[0][0], order[audio.waveforms[0]])


def calibration_for(reference: Artifact, exact: Artifact, probe: Probe) -> Calibration:
    """`exact` is the graph in float32."""
    lengths = tuple(variation for variation in probe.vary if variation == "length")
    models = Models(reference, exact, replace(probe, vary=lengths, calibrating=True), evaluate=False)
    graph = exact.load(probe.devices[1])
    listener = _Overheard(graph.runner)
    # Whatever is done to a case on its way to the graph, such as cutting it into chunks, is done here too.
    overheard = models.as_port(replace(graph, runner=listener)).runner
    wanted = [*(case.inputs for case in _ordinary(models.cases)), *models.reference.calibration]
    taken = [inputs for inputs in wanted if not models.port.runner.declines(inputs)]
    calls: list[Call] = []
    feeds: list[Arrays] = []
    for inputs in spread(taken, _MOST_CASES):
        listener.feeds.clear()
        if (outputs := outputs_on(overheard, inputs)) is not None:
            calls.append((inputs, outputs))
            feeds += listener.feeds
    if not feeds:
        raise PortamentoError(
            "the graph can't be run on any of the inputs, so the cost of its layers can't be measured",
            "Give inputs of ordinary use that it takes: --inputs FILE, or inputs=(x, ...) in Python.",
        )
    task = models.reference.task
    if task is SIGNAL:
        task = _task(graph, models.port.runner, calls, feeds)
    return Calibration(spread(feeds, _MOST_FEEDS), task)
