"""Hold one decoder's forced logits to another's."""

from dataclasses import dataclass

import numpy as np

from portamento.model import Case, Decoder, Divergence, Runner
from portamento.tasks.labels import centred
from portamento.tasks.signal import error_ratio
from portamento.tensors import Array
from portamento.tensors.size import Size, gap
from portamento.verification.decoding.texts import Text, WindowDecoding
from portamento.verification.recording import NO_LAYERS, main_output
from portamento.verification.runs import Replay, measure_further, measure_noise, run_case
from portamento.verification.spool import Spool
from portamento.verification.tolerance import MULTIPLE, SUSPICIOUS, Tolerance

DECODING = "decoding"


@dataclass(frozen=True)
class LogitNoise:
    """The reference's own rounding, in its logits."""

    runner: Runner
    known: Size
    """On the cases whose layers were compared."""
    spool: Spool

    def on(self, hearing: WindowDecoding, text: Text, error: Size) -> Size:
        """Measured on this very text, and again with other last bits if the port is still a near miss."""
        tokens = [*text.opening, *text.written[:-1]]
        case = Case(text.name, hearing.decoder.network_inputs([hearing.features], [tokens]))
        run = run_case(self.runner, case, self.spool, NO_LAYERS)
        if run.error or isinstance(self.runner, Replay):
            return self.known
        output = main_output(run.values)
        measure_noise(self.runner, run, {})
        if MULTIPLE < Tolerance.of(hearing.logits(text), run.noise.get(output, Size())).times_noise(error) < SUSPICIOUS:
            measure_further(self.runner, run)
        return self.known | run.noise.get(output, Size())


def logit_difference(wanted: WindowDecoding, found: WindowDecoding, text: Text, noise: LogitNoise) -> str:
    """Empty if they are within float tolerance, or within the leeway of a runtime that approximates."""
    reference, port = wanted.logits(text), found.logits(text)
    runtime = found.decoder
    if reference.shape != port.shape:
        return f"They have shape {port.shape}, and should have {reference.shape}."
    if runtime.approximation:
        if (share := share_of_spread(reference, port)) <= runtime.leeway:
            return ""
        explained = f"what it approximates ({runtime.approximation}) explains {runtime.leeway:.1%} at most"
        return f"They are off by {share:.1%} of their spread, and {explained}."
    error = gap(reference, port)
    tolerance = Tolerance.of(reference, noise.known, output=True)
    if not tolerance.allows(error):
        tolerance = Tolerance.of(reference, noise.on(wanted, text, error), output=True)
    if tolerance.allows(error):
        return ""
    place = len(text.opening) + _first_wrong_row(reference, port, MULTIPLE * tolerance.noise.peak)
    return f"They are off by {tolerance.times_noise(error):.3g} times the noise, from the token at position {place}."


def share_of_spread(reference: Array, port: Array) -> float:
    return error_ratio(centred([reference]), centred([port]))


def _first_wrong_row(reference: Array, port: Array, allowed: float) -> int:
    return int(np.argmax(~(np.abs(reference - port).max(axis=-1) <= allowed)))


def in_the_caches(runtime: Decoder, text: Text, difference: str) -> Divergence:
    fix = "Look at the caches, and at the position that each new token gets."
    evidence = f"{runtime.description} is right on a whole text, and gives other logits a token at a time."
    return Divergence(DECODING, "cached decoding", fix, (evidence, difference), case=text.name)


def in_the_runtime(runtime: Decoder, text: Text, difference: str) -> Divergence:
    fix = f"Look for a setting that {runtime.description} reads in another way."
    evidence = f"The port's weights are right in our stand-in, and {runtime.description} gives other logits."
    return Divergence(DECODING, "the runtime computes something else", fix, (evidence, difference), case=text.name)
