"""Why a layer is wrong. Each cause tries a correction, and speaks only if that removes the error."""

from collections.abc import Callable

from portamento.verification.causes import (
    activation,
    attention,
    biases,
    blocks,
    channels,
    epsilon,
    folded,
    gru,
    norm_order,
    normalisation,
    operator,
    precision,
    rearranged,
    recurrent,
    replaced,
    scale,
    setting,
    shift,
    states,
    tables,
    training,
)
from portamento.verification.suspect import Finding, Suspect

Cause = Callable[[Suspect], Finding | None]

# Particular causes come before general ones that would fit too: a flipped weight is also a permutation.
CAUSES: tuple[Cause, ...] = (
    training.training_mode,
    states.stale_state,
    precision.overflowing_mask,
    precision.overflow,
    biases.second_bias,
    gru.gru_formula,
    recurrent.directions,
    recurrent.gate_order,
    recurrent.gates_and_directions,
    folded.statistics,
    rearranged.packed_order,
    rearranged.transposed,
    rearranged.flipped,
    blocks.block_left_out,
    blocks.blocks_exchanged,
    norm_order.folded_across_an_activation,
    folded.wrong_fold,
    replaced.wrong_values,
    tables.bare_table,
    epsilon.norm_epsilon,
    attention.head_count,
    setting.other_setting,
    normalisation.input_normalisation,
    activation.other_activation,
    scale.scale_or_offset,
    scale.conjugate,
    scale.lost_bias,
    attention.attention_formula,
    scale.branch_weight,
    shift.shift_in_time,
    channels.permuted,
    replaced.swapped_nearby,
    precision.rounding,
    operator.another_operator,
)

# For a port that was right on the given inputs. A wrong weight or factor would have shown there.
CAUSES_ON_A_VARIATION: tuple[Cause, ...] = (
    states.stale_state,
    precision.overflowing_mask,
    precision.overflow,
    epsilon.norm_epsilon,
    setting.other_setting,
    activation.other_activation,
    operator.another_operator,
)

# For a port that was right on an excerpt. Each experiment is now a long run, so only rows of a table are tried too.
CAUSES_PAST_AN_EXCERPT = (*CAUSES_ON_A_VARIATION, replaced.wrong_values, scale.scale_or_offset, shift.shift_in_time)

# In code, and shown without replaying it.
CAUSES_IN_CODE: tuple[Cause, ...] = (norm_order.norm_order, states.ignored_input)
