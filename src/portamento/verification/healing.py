"""A difference that heals is no fault: fusing, folding and permuting change layers, and leave later ones alone."""

import math
from collections.abc import Mapping
from dataclasses import replace

from portamento.model import CannotRun, Runner
from portamento.tensors import Array
from portamento.tensors.size import Size, size_of
from portamento.verification.layout import aligned
from portamento.verification.noise import apart
from portamento.verification.pairing import Pair, kind_of
from portamento.verification.recording import is_output, listen
from portamento.verification.runs import Replay, Run
from portamento.verification.tolerance import signal_of
from portamento.verification.verdict import Compared

NEARLY = 1e-3
"""Two layers of one kind that are this close are the same layer, slightly wrong."""

_CLEARLY = 3  # times a later value's tolerance: it would have shown the difference
_NEARBY = 12  # later values that are tried first, since most differences heal within their block


class Healing:
    def __init__(self, reference: Runner, port: Runner) -> None:
        self._reference, self._port = reference, port
        self.witnesses: dict[str, str] = {}
        """For each layer whose difference healed, a later value that depends on it and agreed."""
        self.folded: set[Pair] = set()
        """Norms that agreed but for a gain and a bias, which one model has in its next layers."""

    def faults_kept(self, rows: Mapping[Pair, Compared], reference: Run, port: Run) -> list[Compared]:
        """The rows without the differences that heal, up to the first that doesn't."""
        kept: list[Compared] = []
        faulty = False
        for pair, row in rows.items():
            if row.passed or is_output(pair.reference):
                kept.append(row)
            elif self._only_lacks_its_gain(pair, row, reference, port):
                self.folded.add(pair)
            elif self._never_the_same(pair, rows):
                continue
            elif faulty or pair.by == "user" or not self._heals(pair, rows, reference, port):
                kept.append(row)
                faulty = True
        return kept

    def _never_the_same(self, pair: Pair, rows: Mapping[Pair, Compared]) -> bool:
        """Two layers that were paired by a guess, and differ inside a block that agrees."""
        a, b = self._reference.layer(pair.reference), self._port.layer(pair.port)
        alike = a.leaf and b.leaf and kind_of(a.kind) == kind_of(b.kind) != "identity"
        if pair.firm or (alike and rows[pair].relative < NEARLY):
            return False
        return _agreeing_block(pair, rows) is not None

    def _only_lacks_its_gain(self, pair: Pair, row: Compared, reference: Run, port: Run) -> bool:
        """A norm whose gain and bias a converter says it moved into the next layers, which will show a wrong one."""
        sides = (self._reference, pair.reference), (self._port, pair.port)
        if row.problem or not any(runner.settings(layer).get("folded") for runner, layer in sides):
            return False
        wanted = reference.values[pair.reference].read()
        found = aligned(port.values[pair.port].read(), wanted)
        if found is None:
            return False
        # (frames, channels), each channel about its own mean
        x, y = (values.reshape(-1, values.shape[-1]).astype(float) for values in (found, wanted))
        x, y = x - x.mean(axis=0), y - y.mean(axis=0)
        gains = (x * y).sum(axis=0) / (x * x).sum(axis=0).clip(min=1e-30)
        return size_of(y - gains * x).peak <= row.tolerance

    def _heals(self, pair: Pair, rows: Mapping[Pair, Compared], reference: Run, port: Run) -> bool:
        pairs = list(rows)
        later = {other: rows[other] for other in pairs[pairs.index(pair) + 1 :] if rows[other].passed}
        if any(other.reference == self.witnesses.get(pair.reference) for other in later):
            return True
        if not later:
            return False
        try:
            witness = self._dependent(pair, rows[pair], later, reference, port)
        except CannotRun:
            # With no experiment, only a block vouches for what is inside it, and only for a plain difference.
            witness = _agreeing_block(pair, rows) if rows[pair].relative >= NEARLY else None
        if witness:
            self.witnesses[pair.reference] = witness.reference
        return witness is not None

    def _dependent(
        self, pair: Pair, row: Compared, later: Mapping[Pair, Compared], reference: Run, port: Run
    ) -> Pair | None:
        """A later pair that agrees, although noise of this difference's size would have moved it."""
        on_port = isinstance(self._reference, Replay) or bool(reference.error)
        runner, run = (self._port, port) if on_port else (self._reference, reference)
        by_name = {(other.port if on_port else other.reference): other for other in later}
        layer = pair.port if on_port else pair.reference
        scale = size_of(signal_of(run.values[layer].read())).rms
        share = min(row.relative, 1.0) if math.isfinite(row.relative) else 1.0
        amplitude = scale * share if scale else row.error
        if not math.isfinite(amplitude):
            return None
        moved: list[Pair] = []

        def hear(name: str, values: Array) -> None:
            if not moved and name in by_name and run.values[name].shape == values.shape:
                movement: Size = apart(run.values[name].read(), values)
                if movement.finite and movement.peak > _CLEARLY * later[by_name[name]].tolerance:
                    moved.append(by_name[name])

        layers = [name for name in by_name if not is_output(name)]
        for until in [layers[_NEARBY], None] if len(layers) > _NEARBY else [None]:
            listen(runner, run.case.inputs, hear, replace(run.overrides, nudge={layer: amplitude}, until=until))
            if moved:
                return moved[0]
        return None


def _agreeing_block(pair: Pair, rows: Mapping[Pair, Compared]) -> Pair | None:
    """A module around the layer whose result agrees; or an output, if they all do."""
    path, _, call = pair.reference.partition("#")
    around = [other for other in rows if path.startswith(other.reference + ".") and not call]
    outputs = [other for other in rows if is_output(other.reference)]
    whole = outputs[:1] if all(rows[other].passed for other in outputs) else []
    return next((other for other in (*around, *whole) if rows[other].passed), None)
