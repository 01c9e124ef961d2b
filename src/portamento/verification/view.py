"""One value as each model has it, and whether a correction has removed the error in it."""

from dataclasses import dataclass
from functools import cached_property

from portamento.tensors import Array
from portamento.tensors.size import Size, gap, numeric, size_of
from portamento.verification.layout import aligned
from portamento.verification.tolerance import Tolerance, unmasked

GONE = 0.02
"""A formula's own rounding is allowed for, so long as it leaves no more than this share of the error."""

_FORMULA_NOISE = 1e-5
_VANISHED = 1e-3  # of the error. A wrong model may amplify its own rounding more than the right one does.


@dataclass(frozen=True)
class View:
    """`port` is in the reference's layout, if its shape allows."""

    what: str
    reference: Array
    port: Array
    tolerance: Tolerance
    slack: float = 0.0
    """On a case whose noise was not measured: the share of the value's size that may be noise."""

    @classmethod
    def of(cls, what: str, reference: Array, port: Array, noise: Size, slack: float = 0.0) -> "View":
        found = aligned(port, reference)
        reference, port = unmasked(reference, port if found is None else found)
        return cls(what, numeric(reference), numeric(port), Tolerance.of(reference, noise), slack)

    @cached_property
    def error(self) -> Size:
        return gap(self.reference, self.port) if self.reference.shape == self.port.shape else self.tolerance.scale

    @property
    def relative_noise(self) -> float:
        scale = self.tolerance.scale.rms
        return self.tolerance.noise.rms / scale if scale else 0.0

    @property
    def wrong(self) -> bool:
        return not self.allows(self.error)

    def allows(self, left: Size) -> bool:
        return self.tolerance.allows(left) or left.rms <= self.slack * self.tolerance.scale.rms

    def agree(self, a: Array, b: Array, rewritten: bool = False) -> bool:
        """Whether a correction that leaves these two has removed the error. `rewritten`: a model made both."""
        if a.shape != b.shape or not a.size:
            return False
        left = gap(a, b)
        if not left.finite:
            return False
        if self.slack:
            return self.allows(left) or (self.error.finite and left.rms < GONE * self.error.rms)
        if self.tolerance.allows(left):
            return left.rms < 0.5 * self.error.rms
        if rewritten and left.rms < _VANISHED * min(self.error.rms, self.tolerance.scale.rms):
            return True
        return left.rms < _FORMULA_NOISE * size_of(b).rms and left.rms < GONE * self.error.rms
