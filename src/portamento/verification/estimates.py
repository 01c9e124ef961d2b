"""Cheap estimates of a run's noise. A port that agrees within one needs no float64 run, which costs most."""

from collections.abc import Iterator

from portamento.model import Case, Runner
from portamento.tensors import Tensor
from portamento.tensors.size import Size, size_of
from portamento.verification.noise import Noise, shaken_noise
from portamento.verification.runs import Run
from portamento.verification.tolerance import signal_of

COSTLY_BYTES = 32 * 2**20
"""Of a run's layers. Below this, measuring the noise of each ordinary case costs too little to be worth sparing."""

_SHAKEN_MARGIN = 2  # one run's movement is a random number, and may come out small


def _level(tensor: Tensor) -> float:
    return size_of(signal_of(tensor.read())).rms


class Estimates:
    def __init__(self, runner: Runner, measured: Run) -> None:
        """`measured` is a run on an ordinary input, with its noise."""
        self._runner, self._noise = runner, measured.noise
        self._whole = measured.case.excerpt_of
        self._levels = {name: _level(tensor) for name, tensor in measured.values.items()}
        self._costly = sum(tensor.nbytes for tensor in measured.values.values()) > COSTLY_BYTES

    def suit(self, case: Case) -> bool:
        """A padded batch has its items' noise already."""
        return not case.items and (self._costly or case.extreme or case.outputs_only)

    def of(self, run: Run) -> Iterator[Noise]:
        """The cheapest first."""
        lent = {name: self._lent(name, tensor) for name, tensor in run.values.items()}
        if self._is_another_recording(run.case):
            # The measured one may be far the noisier, as a quiet room with an offset is, and would excuse a fault.
            shaken = self._shaken(run)
            yield {name: (lent[name] & own * _SHAKEN_MARGIN) | own for name, own in shaken.items()}
            return
        yield lent
        if run.case.outputs_only:  # in float64, its values would double the memory that running takes
            shaken = self._shaken(run)
            yield {name: noise | shaken.get(name, Size()) for name, noise in lent.items()}

    def _is_another_recording(self, case: Case) -> bool:
        return not (case.derived or case.extreme or case.name == self._whole)

    def _shaken(self, run: Run) -> Noise:
        return shaken_noise(self._runner, run.case.inputs, run.values, run.overrides, run.layers)

    def _lent(self, name: str, tensor: Tensor) -> Size:
        """The measured run's noise, and less of it where the values are smaller."""
        measured, level = self._levels.get(name, 0.0), _level(tensor)
        noise = self._noise.get(name, Size())
        return noise * (level / measured) if level < measured else noise
