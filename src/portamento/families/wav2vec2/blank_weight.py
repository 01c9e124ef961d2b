"""fairseq's `blank_weight` changes the blank's logit. No other library has it, so it goes into the head."""

from dataclasses import replace
from typing import Literal

from portamento.model import Model
from portamento.tensors import Array, Computed, Tensor
from portamento.tensors.dtypes import FLOAT32

Mode = Literal["add", "set"]


def with_blank_weight(model: Model, weight_name: str, bias_name: str, amount: float, mode: Mode) -> Model:
    """The names are the head's, as the file has them. fairseq's blank is label 0."""
    checkpoint = model.checkpoint
    if mode == "add":
        edited = {bias_name: _first_row(checkpoint[bias_name], amount, add=True)}
    else:
        edited = {bias_name: _first_row(checkpoint[bias_name], amount, add=False)}
        edited[weight_name] = _first_row(checkpoint[weight_name], 0.0, add=False)
    how = "added to" if mode == "add" else "put in place of"
    note = f"fairseq's blank_weight, {amount:g}, is {how} the blank's logit. The head does that here."
    return replace(
        model,
        checkpoint=replace(checkpoint, tensors=checkpoint.tensors | edited),
        edited=True,
        folded=dict.fromkeys(edited, "blank_weight folded in"),
        notes=(*model.notes, note),
    )


def _first_row(tensor: Tensor, value: float, add: bool) -> Tensor:
    """In float32, since a half-precision sum would be rounded."""

    def values() -> Array:
        rows = tensor.read().astype(FLOAT32)
        rows[0] = rows[0] + value if add else value
        return rows

    return Computed(tensor.shape, FLOAT32, values)
