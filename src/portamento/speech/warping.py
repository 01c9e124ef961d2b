"""Line two sequences of frames up in time."""

import numpy as np

from portamento.tensors import Array

_SLACK_FRAMES = 64  # how far the two may drift apart, beyond the difference in their lengths
_BOTH, _FIRST_ONLY, _SECOND_ONLY = range(3)  # which of them moved on, to reach a pair of frames


def warping_path(first: Array, second: Array, penalty: float) -> tuple[Array, Array]:
    """The frames of each that are paired, from both starts to both ends, with the least squared distance.

    Both are (frames, features). A step that moves on in only one of them costs `penalty` more.
    """
    extra = len(second) - len(first)
    behind, ahead = _SLACK_FRAMES + max(-extra, 0), _SLACK_FRAMES + max(extra, 0)
    # The least cost of reaching each frame of `second`, one place up: place 0 is before the start.
    totals = np.full(len(second) + 1, np.inf)
    totals[0] = 0.0
    steps = []
    for row, frame in enumerate(first):
        start, stop = max(row - behind, 0), min(row + ahead + 1, len(second))
        distances = np.square(second[start:stop] - frame).sum(axis=1)
        diagonal, vertical = totals[start:stop], totals[start + 1 : stop + 1] + penalty
        step = np.where(diagonal <= vertical, _BOTH, _FIRST_ONLY).astype(np.int8)
        # A run of steps along `second` costs a difference of running sums, so the best start is a running minimum.
        running = np.cumsum(distances + penalty)
        entering = np.minimum(diagonal, vertical) + distances - running
        best = np.minimum.accumulate(entering)
        step[best < entering] = _SECOND_ONLY
        totals[start] = np.inf
        totals[start + 1 : stop + 1] = best + running
        steps.append((start, step))

    row, column = len(first) - 1, len(second) - 1
    path = [(row, column)]
    while row or column:
        start, step = steps[row]
        taken = step[column - start]
        if taken != _SECOND_ONLY:
            row -= 1
        if taken != _FIRST_ONLY:
            column -= 1
        path.append((row, column))
    rows, columns = np.array(path[::-1]).T
    return rows, columns
