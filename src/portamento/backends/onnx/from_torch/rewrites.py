"""torch functions that one exporter or both lack, tie to one length, or get wrong, in terms of others.

A size is a symbol under torch.export and a tensor under TorchScript, so nothing here branches on a free one.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from portamento.backends.torch.export.rewriting import Rewrites


def _adaptive_windows(x: Tensor, axis: int, count: Any) -> tuple[Tensor, Tensor, Tensor]:
    """x with that axis as the last two, (window, place); which places are inside their window; and how many."""
    length = x.shape[axis]
    windows = torch.arange(count)
    starts = windows * length // count
    ends = ((windows + 1) * length + count - 1) // count
    places = starts[:, None] + torch.arange(length // count + 2)
    held = torch.minimum(places, ends[:, None] - 1)
    return x.transpose(axis, -1)[..., held], places < ends[:, None], ends - starts


def _adaptive_mean(x: Tensor, axis: int, count: Any) -> Tensor:
    if isinstance(count, int) and count == 1:
        return x.mean(axis, keepdim=True)
    values, inside, sizes = _adaptive_windows(x, axis, count)
    return (values.masked_fill(~inside, 0).sum(-1) / sizes.to(x.dtype)).transpose(axis, -1)


def _adaptive_max(x: Tensor, axis: int, count: Any) -> Tensor:
    if isinstance(count, int) and count == 1:
        return x.amax(axis, keepdim=True)
    return _adaptive_windows(x, axis, count)[0].amax(-1).transpose(axis, -1)


def _adaptive(along: Any, axes: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    if return_indices:
        return NotImplemented
    counts = output_size if isinstance(output_size, (list, tuple)) else [output_size] * axes
    for axis, count in enumerate(counts, input.ndim - axes):
        if count is not None:
            input = along(input, axis, count)
    return input


def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **_: Any) -> Any:
    if mode == "area" and size is not None:
        return _adaptive(_adaptive_mean, input.ndim - 2, input, size)
    if mode in ("nearest", "nearest-exact") and size is not None and input.ndim == 3:
        return _nearest(input, size[0] if isinstance(size, (list, tuple)) else size, mode == "nearest-exact")
    return NotImplemented


def _nearest(frames: Tensor, count: Any, centred: bool) -> Tensor:
    """torch finds each source frame in float32. ONNX's Resize rounds another way, and now and then takes the next."""
    length = torch.zeros(1) + frames.shape[-1]
    places = torch.arange(count).float() + (0.5 if centred else 0.0)
    sources = (places * (length / (torch.zeros(1) + count))).floor()
    return frames.index_select(2, torch.minimum(sources, length - 1).long())


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: Any = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The exporters want four axes, as many key heads as query heads, and a flag that is no tensor."""
    if dropout_p:
        return NotImplemented
    if enable_gqa and (group := int(query.shape[-3]) // int(key.shape[-3])) > 1:
        heads = torch.arange(int(query.shape[-3])) // group
        key = key.index_select(key.ndim - 3, heads)
        value = value.index_select(value.ndim - 3, heads)
    scores = query @ key.transpose(-2, -1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.arange(query.shape[-2])[:, None] < torch.arange(key.shape[-2]), -torch.inf)
    if attn_mask is None:
        return scores.softmax(-1) @ value
    if attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(scores.dtype)
    # A query that may attend to nothing gets zeros, where a softmax gives NaN.
    blind = attn_mask.amax(-1, keepdim=True) == -torch.inf
    return ((scores + attn_mask.masked_fill(blind, 0.0)).softmax(-1) @ value).masked_fill(blind, 0.0)


def _log1p(input: Tensor) -> Any:
    """log(1 + x) loses a quiet signal in the sum. The last factor makes up for what was rounded away."""
    if not input.is_floating_point():
        return NotImplemented
    total = 1 + input
    kept = total - 1
    return torch.where(kept == 0, input, total.log() * torch.where(kept == input, 1.0, input / kept))


def _expm1(input: Tensor) -> Any:
    if not input.is_floating_point():
        return NotImplemented
    power = input.exp()
    near_zero = torch.where(power == 1, input, (power - 1) * input / power.log())
    return torch.where(input.abs() < 1, near_zero, power - 1)


def _log_sigmoid(input: Tensor) -> Tensor:
    return -F.softplus(-input)


def _median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    values, order = (input.flatten() if dim is None else input).sort(dim=dim or 0)
    middle = (values.shape[dim or 0] - 1) // 2
    if dim is None:
        return values.select(0, middle)
    picked = [one.narrow(dim, middle, 1) for one in (values, order)]
    return torch.return_types.median([one if keepdim else one.squeeze(dim) for one in picked])


def _projected_layer(steps: Tensor, hidden: Tensor, cell: Tensor, weights: list[list[Tensor]]) -> tuple[Tensor, ...]:
    """A plain LSTM with the projection folded into its recurrent weight. The first state comes in as an input."""
    times = torch.arange(steps.shape[0])[:, None, None]
    begins = [times == 0, times == steps.shape[0] - 1]
    widened = torch.cat([steps, *(begins[way].to(steps.dtype) * hidden[way] for way in range(len(weights)))], -1)
    plain = []
    for way, (forward, recurrent, *biases, projection) in enumerate(weights):
        first = [recurrent if other == way else torch.zeros_like(recurrent) for other in range(len(weights))]
        plain += [torch.cat([forward, *first], 1), recurrent @ projection, *biases]
    state = (torch.zeros_like(cell), cell)
    steps, last, cell = torch.lstm(widened, state, plain, bool(biases), 1, 0.0, False, len(weights) == 2, False)
    halves = steps.chunk(len(weights), -1)
    steps = torch.cat([F.linear(halves[way], own[-1]) for way, own in enumerate(weights)], -1)
    return steps, torch.stack([F.linear(last[way], own[-1]) for way, own in enumerate(weights)]), cell


def _lstm(steps: Tensor, state: Any, weights: Any, has_biases: Any, layers: Any, *settings: Any) -> Any:
    """ONNX's has no `proj_size`."""
    if torch.is_tensor(state):  # the batch sizes of a packed sequence
        return NotImplemented
    *_, bidirectional, batch_first = settings
    ways = 2 if bidirectional else 1
    count = len(weights) // (layers * ways)
    if count == (4 if has_biases else 2):
        return NotImplemented
    grouped = [weights[start : start + count] for start in range(0, len(weights), count)]
    steps = steps.transpose(0, 1) if batch_first else steps
    finals = []
    for first in range(0, layers * ways, ways):
        own = slice(first, first + ways)
        steps, *final = _projected_layer(steps, state[0][own], state[1][own], grouped[own])
        finals.append(final)
    return steps.transpose(0, 1) if batch_first else steps, *map(torch.cat, zip(*finals, strict=True))


REWRITES: Rewrites = {
    "lstm": _lstm,
    **{f"adaptive_avg_pool{axes}d": partial(_adaptive, _adaptive_mean, axes) for axes in (1, 2, 3)},
    **{f"adaptive_max_pool{axes}d": partial(_adaptive, _adaptive_max, axes) for axes in (1, 2, 3)},
    "interpolate": _interpolate,
    "scaled_dot_product_attention": _attention,
    "log1p": _log1p,
    "expm1": _expm1,
    "log_sigmoid": _log_sigmoid,
    "median": _median,
}
