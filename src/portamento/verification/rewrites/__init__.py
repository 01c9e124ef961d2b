"""Causes that are in code. Each changes one of a model's recorded operations, as a port would get it wrong.

Only torch's operations can be replayed. That is enough for a port in any framework: the reference is changed until it
gives what the port does.
"""

from collections.abc import Callable, Iterator

from portamento.verification.rewrites import arguments, convolution, gates, masks, numbers, relative, rotary, wiring
from portamento.verification.rewrites.experiment import Experiment, Rewrite

Rewrites = Callable[[Experiment], Iterator[Rewrite]]

# These say more than a formula over the two values can: another log is also a constant scale.
PARTICULAR: tuple[Rewrites, ...] = (
    rotary.rotary,
    relative.relative_shift,
    masks.attention_mask,
    masks.attention_scale,
    numbers.log_base,
    numbers.floors,
    numbers.positions,
    numbers.wave_base,
    gates.halves,
    gates.reset,
    arguments.variance,
    arguments.choices,
    arguments.window,
    convolution.padding,
    convolution.convolution,
    convolution.other_strides,
    wiring.layer_left_out,
    wiring.residual_source,
)
GENERAL: tuple[Rewrites, ...] = (
    arguments.activation,
    arguments.other_axis,
    numbers.factors,
    numbers.trimming,
    wiring.order,
    wiring.repeats,
    wiring.sign,
    wiring.term_left_out,
    wiring.step_left_out,
)
# With enough steps taken out of both models, any two agree.
IN_A_ROW = tuple(kind for kind in (*PARTICULAR, *GENERAL) if kind not in (wiring.term_left_out, wiring.step_left_out))
