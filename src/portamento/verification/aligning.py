"""One value of each model, in one layout and without padded frames."""

from dataclasses import dataclass

import numpy as np

from portamento.speech.ctc import log_softmax
from portamento.tensors import Array, Shape
from portamento.verification.layout import best_layout
from portamento.verification.pairing import Pair
from portamento.verification.recording import is_output, outputs_of
from portamento.verification.runs import Run, has_items
from portamento.verification.timing import valid_part


@dataclass(frozen=True)
class Aligned:
    reference: list[Array]
    """The whole value; or for a padded batch, each item's real part."""
    port: list[Array]
    reordered: bool = False
    """The port has its axes in another order."""

    def joined(self) -> tuple[Array, Array]:
        if len(self.reference) == 1:
            return self.reference[0], self.port[0]
        return np.concatenate(self.reference, axis=None), np.concatenate(self.port, axis=None)


def _cut_to(values: Array, shape: Shape) -> Array:
    """Along the one axis on which it is longer, if there is one."""
    lengths = zip(values.shape, shape, strict=False)
    if values.ndim != len(shape) or sum(have != wanted for have, wanted in lengths) != 1:
        return values
    return values[tuple(map(slice, shape))]


@dataclass(frozen=True)
class Meeting:
    """Both models' runs on one case."""

    reference: Run
    port: Run
    alone: tuple[Run, ...] = ()
    """For a padded batch: the reference's run on each of its items."""
    apart: bool = False
    """Hold the port to those, and not to the reference's padded run."""
    log_softmaxes_ahead: int = 0
    """1 if only the port's main output is log-probabilities, and -1 if only the reference's is."""

    @property
    def pattern(self) -> Run:
        """A run of the reference that got through."""
        return self.alone[0] if self.reference.error else self.reference

    def aligned(self, pair: Pair) -> Aligned | None:
        """None where padding can't be told from signal."""
        name, found = pair.reference, self.port.values[pair.port].read()
        # Scores and log-probabilities are the same model, so the side that has only scores is brought level.
        ahead = self.log_softmaxes_ahead if name == outputs_of(self.pattern.values)[0] else 0

        def read(run: Run) -> Array:
            return log_softmax(run.values[name].read()) if ahead > 0 else run.values[name].read()

        if self.reference.error:
            frame = self._padded_like(name, read(self.alone[0]))
            if frame is None:
                return None
        else:
            frame = read(self.reference)
        layout = best_layout(found, frame)
        if layout is None and self._dropped_its_padding(name, frame):
            found = _cut_to(found, frame.shape)
            if (layout := best_layout(found, frame)) is None and not is_output(name):
                return None
        if layout is None:
            return Aligned([frame], [found])
        found = log_softmax(layout.apply(found)) if ahead < 0 else layout.apply(found)
        if not self.alone:
            return Aligned([frame], [found], layout.reorders)
        if not self.reference.error and not has_items(name, self.reference, list(self.alone)):
            whole = all(name in item.values and item.values[name].shape == frame.shape for item in self.alone)
            return Aligned([frame], [found]) if (whole or is_output(name)) and not self.apart else None
        shapes = [item.values[name].shape for item in self.alone]
        parts = [valid_part(frame.shape, shape, n, len(shapes)) for n, shape in enumerate(shapes)]
        wanted = [read(item) if self.apart else frame[part] for item, part in zip(self.alone, parts, strict=True)]
        return Aligned(wanted, [found[part] for part in parts])

    def _dropped_its_padding(self, name: str, frame: Array) -> bool:
        """As packed sequences do for a lone item. The shapes have been compared already, on the item in full."""
        if len(self.alone) != 1 or not self.reference.case.derived or name not in self.alone[0].values:
            return False
        return self.alone[0].values[name].shape == frame.shape

    def _padded_like(self, name: str, first: Array) -> Array | None:
        """The reference takes no padded batch, so the port's layout has to be guessed from its first item."""
        shapes = [item.values[name].shape for item in self.alone if name in item.values]
        if len(shapes) < len(self.alone) or any(shape[:1] != (1,) or len(shape) != first.ndim for shape in shapes):
            return None
        frame = np.zeros((len(shapes), *np.max(shapes, axis=0)[1:]), first.dtype)
        frame[0][tuple(slice(length) for length in first.shape[1:])] = first[0]
        return frame
