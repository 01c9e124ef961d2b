"""Which lengths a model takes along one axis, found by running it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

Takes = Callable[[int], bool]

_USUAL_STRIDES = (2, 3, 4, 5, 8, 10, 16, 32, 64, 80, 128, 160, 240, 256, 320, 480, 512, 640, 1024, 2048)
_MANY_STRIDES = 2560  # a multiple of 160, 256, 320 and 512


@dataclass(frozen=True)
class Range:
    """`least`, and every `step` after it up to `most`."""

    least: int
    step: int = 1
    most: int | None = None

    def __contains__(self, length: int) -> bool:
        return length == self.up(length)

    def up(self, length: int) -> int:
        """The first that is no shorter, or else the last."""
        length = max(length, self.least)
        length += (self.least - length) % self.step
        return min(length, self.most or length)

    def down(self, length: int) -> int:
        return self.up(length - self.step + 1)

    def last_where(self, holds: Takes, good: int, bad: int) -> int:
        """By bisection from `good` towards `bad`, which may lie on either side of it."""
        while abs(bad - good) > self.step:
            middle = good + (bad - good) // self.step // 2 * self.step
            good, bad = (middle, bad) if holds(middle) else (good, middle)
        return good


def find_range(takes: Takes, given: int, brief: int, affordable: int) -> Range | None:
    """None if it takes only `given`, or a few around that.

    Runs are kept near `brief` where the model allows it, and none is longer than `affordable` or four times `given`.
    """
    halved = (given >> halvings for halvings in range((given // brief).bit_length() - 1, 0, -1))
    anchor = next(filter(takes, halved), given)
    if anchor == given and not any(map(takes, _far_from(given))):
        return None
    step = next((step for step in _steps(anchor) if _steps_by(takes, anchor, step)), None)
    if step is None:
        return None
    found = Range(1, step)
    least = found.last_where(takes, anchor, bad=(anchor - 1) % step + 1 - step)
    found = replace(found, least=least)
    longest = found.down(max(affordable, given))
    if longest == given or takes(longest):
        return found
    return replace(found, most=found.last_where(takes, found.down(given), longest))


def _far_from(given: int) -> list[int]:
    """Lengths of which a model that isn't fixed takes at least one, whatever its stride."""
    power = 1 << given.bit_length() - 1
    lengths = [given // 2, given * 3 // 5, given - power // 2, given + power, 2 * given, given + _MANY_STRIDES]
    divisors = [step for step in _steps(given) if step > 1 and given % step == 0]
    primes = [one for one in divisors if all(one % other for other in divisors if other < one)]
    lengths += [given - given // prime for prime in primes]
    return [length for length in lengths if 0 < length <= 4 * given and length != given]


def _steps(length: int) -> list[int]:
    divisors = {step for step in range(1, length + 1) if length % step == 0}
    return sorted(divisors | {stride for stride in _USUAL_STRIDES if stride < length})


def _steps_by(takes: Takes, anchor: int, step: int) -> bool:
    """Shorter lengths are tried first. Longer ones are for an `anchor` that is near the least."""

    def around(direction: int) -> Iterator[int]:
        counts = {1, 2, 3, anchor // 5 // step | 1, anchor // 3 // step | 1}
        return (anchor + direction * count * step for count in sorted(counts))

    return any(all(length > 0 and takes(length) for length in around(direction)) for direction in (-1, 1))
