"""A checkpoint of any family, as something to verify."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from portamento.families.checkpoint_account import StoredLayout, is_rounded
from portamento.families.family import Family
from portamento.families.weight_norms import find_weight_norms, unfolded
from portamento.model import Account, Artifact, Canonical, LoadedModel, Model, Overrides, Rounding, Setting
from portamento.tensors import Rounded, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32, is_float


class CheckpointArtifact(Artifact):
    has_family = True

    def __init__(self, family: Family, model: Model) -> None:
        self.family = family
        self.model = model
        self.files = (model.checkpoint.path, *model.checkpoint.files)
        self.assumptions = model.assumptions
        self.notes = model.notes
        self._loaded: dict[str | None, LoadedModel] = {}

    @cached_property
    def _layout(self) -> StoredLayout:
        return StoredLayout(self.family, self.model)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        if device not in self._loaded:
            self._loaded[device] = self.family.loaded(self.model, device)
        return self._loaded[device]

    def native(self) -> Any:
        return self.family.load(self.model)

    def weights(self) -> Tensors:
        return {name: tensor for name, tensor in self.model.checkpoint.items() if is_float(tensor.dtype)}

    def canonical(self) -> Canonical | None:
        return Canonical(self.family.name, self.model.config, self.family.comparable(self.model))

    def account(self, source: Canonical) -> Account | None:
        return self._layout.account(source.tensors) if source.family == self.family.name else None

    def settings(self) -> Mapping[str, Setting]:
        return self.family.settings(self.model)

    def rounding(self) -> Rounding | None:
        """A rounded weight norm is listed as its folded weight, which every kind of reference has or can give."""
        if not any(map(is_rounded, self.model.checkpoint.values())) or not (rounded := self._layout.rounded()):
            return None
        elements: Counter[str] = Counter()
        for tensor in rounded.values():
            elements[tensor.scheme if isinstance(tensor, Rounded) else tensor.dtype.name] += tensor.size
        scheme = elements.most_common(1)[0][0]
        # A library that follows its weights' dtype follows that of the bulk, not of a stray buffer.
        bulk = 2 * elements[FLOAT16.name] > sum(tensor.size for tensor in self.weights().values())
        in_float16 = Overrides(dtype=FLOAT16) if bulk and self.family.computes_as_stored(self.model) else None
        return Rounding(scheme, self._without_rounding, rounded, in_float16=in_float16)

    def _without_rounding(self, exact: Mapping[str, Tensor]) -> Artifact:
        checkpoint = self.model.checkpoint
        tensors = {name: exact.get(name, tensor) for name, tensor in checkpoint.items()}
        for name, norm in find_weight_norms(checkpoint).items():
            if name in exact:
                gain, direction = checkpoint[norm.gain], checkpoint[norm.direction]
                tensors[norm.gain], tensors[norm.direction] = unfolded(exact[name], gain, direction)
        widened = {name: ops.cast(tensor, FLOAT32, name) for name, tensor in tensors.items()}
        return self.family.artifact(replace(self.model, checkpoint=replace(checkpoint, tensors=widened), edited=True))
