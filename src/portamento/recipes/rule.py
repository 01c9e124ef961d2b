"""One rule of a recipe: which tensors it takes, what it does to them, and how to undo it."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from portamento.recipes import fusing
from portamento.recipes.pattern import Pattern
from portamento.tensors import Tensor, ops
from portamento.tensors.dtypes import DTYPES


def _listed(value: Any) -> Any:
    return value if isinstance(value, (list, tuple)) else [value]


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Axes = Annotated[tuple[int, ...], BeforeValidator(_listed)]
Role = Literal["weight", "bias", "gain", "shift", "mean", "variance"]


class Rule(BaseModel):
    """Operations run in one order: join or fold, from_shape, pick, transpose, flip, reshape, dtype, split or unfold."""

    model_config = ConfigDict(extra="forbid", frozen=True, populate_by_name=True, coerce_numbers_to_str=True)

    sources: Names = Field((), alias="from")
    to: Names = ()
    keep: Names = ()
    drop: Names = ()
    reason: str = ""
    when: str = ""
    """The rule counts only for this variant of a family; `not NAME` for all others."""
    optional: bool = False
    """The rule may match nothing."""
    join: int | None = None
    split: int | None = None
    sizes: tuple[int, ...] | None = None
    weight_norm: Literal["fold", "unfold"] | None = None
    batch_norm: tuple[Role, ...] | None = None
    """What each name in `from` is. They give a weight and a bias, and only the weight is then rearranged."""
    epsilon: float = Field(1e-5, ge=0)
    blocks: int | None = Field(None, gt=0)
    pick: tuple[Axes, ...] | None = None
    """`axis` is cut into `blocks`. Each block of the result is the sum of those listed for it, which may be none."""
    axis: int = 0
    transpose: tuple[int, ...] | Literal[True] | None = None
    flip: Axes | None = None
    reshape: tuple[int, ...] | None = None
    from_shape: tuple[int, ...] | None = None
    """The shape to start from: it can part an axis before a transpose, and lets a reshape run backwards."""
    dtype: str | None = None
    repeat: bool = False
    """Every name in `to` gets the same tensor."""
    zeros: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    """The shape of a tensor that has no source, such as a recurrent layer's first state."""

    @cached_property
    def takes(self) -> list[Pattern]:
        return [Pattern(text) for text in self.sources or self.keep or self.drop]

    @cached_property
    def gives(self) -> list[Pattern]:
        return [Pattern(text) for text in self.to]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dtype not in (None, *DTYPES):
            raise ValueError(f"`dtype` is one of {', '.join(DTYPES)}")
        if self.zeros is not None:
            return self._check_zeros()
        if sum(map(bool, (self.sources, self.keep, self.drop))) != 1 or bool(self.sources) != bool(self.to):
            raise ValueError("a rule has either `from` and `to`, or `keep`, or `drop`")
        if self.drop and not self.reason:
            raise ValueError("a `drop` rule needs a `reason`")
        self._check_fusing()
        if self.sizes and min(self.sizes) < 0:
            raise ValueError("`sizes` can't be negative")
        for names, count, word, key, norm in (
            ("from", len(self.sources), "join", self.join, "fold"),
            ("to", 1 if self.repeat else len(self.to), "split", self.split, "unfold"),
        ):
            if self.weight_norm == norm and count != 2:
                raise ValueError(f"to {norm} weight norm, `{names}` lists the gain and then the direction")
            if self.weight_norm != norm and self.batch_norm is None and (count > 1) != (key is not None):
                raise ValueError(f"`{word}: AXIS` goes with several names in `{names}`, and they with it")
        known = set(self.takes[0].fields)
        if self.sources and any(set(pattern.fields) != known for pattern in self.takes):
            raise ValueError("every name in `from` needs the same placeholders")
        if any(pattern.wild for pattern in self.gives) or (len(self.sources) > 1 and self._wild):
            raise ValueError("write {name*} in place of *, on both sides, so that the text can be carried over")
        if unknown := {field for pattern in self.gives for field in pattern.fields} - known:
            raise ValueError(f"`to` uses {{{min(unknown)}}}, which `from` doesn't have")
        return self

    def _check_zeros(self) -> Self:
        others = self.model_dump(exclude_defaults=True).keys() - {"to", "zeros", "dtype", "reason", "when"}
        if others or not self.to or any(pattern.fields or pattern.wild for pattern in self.gives):
            raise ValueError("a `zeros` rule has only `to`, with whole names, and a `dtype` and a `reason`")
        return self

    def _check_fusing(self) -> None:
        if (self.blocks is None) != (not self.pick):
            raise ValueError("`blocks: COUNT` and `pick` go together")
        if any(not 0 <= index < (self.blocks or 0) for pick in self.pick or () for index in pick):
            raise ValueError(f"`pick` counts the blocks from 0 to {(self.blocks or 0) - 1}")
        if (roles := self.batch_norm) is None:
            return
        if (
            len(set(roles)) != len(roles)
            or len(roles) != len(self.sources)
            or {"weight", "mean", "variance"} - {*roles}
        ):
            raise ValueError("`batch_norm` says what each name in `from` is, and needs weight, mean and variance")
        if len(self.to) != 2 or self.repeat or self.weight_norm or self.join is not None or self.split is not None:
            raise ValueError("`batch_norm` gives just two names in `to`: the weight and then the bias")

    @property
    def _wild(self) -> bool:
        return any(pattern.wild for pattern in self.takes)

    @property
    def operations(self) -> str:
        unused = sorted(set(range(self.blocks or 0)).difference(*self.pick or ()))
        done = {
            "joined": self.join is not None,
            "weight norm folded": self.weight_norm == "fold",
            "batch norm folded": self.batch_norm is not None,
            "blocks rearranged": self.pick is not None,
            f"blocks {unused} of {self.blocks} left out": bool(unused),
            "transposed": self.transpose is not None,
            "flipped": self.flip is not None,
            "reshaped": self.reshape is not None,
            f"cast to {self.dtype}": self.dtype is not None,
            "repeated": self.repeat,
            "split": self.split is not None,
            "weight norm unfolded": self.weight_norm == "unfold",
        }
        return ", ".join(name for name, used in done.items() if used)

    def transform(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        tensor = tensors[0]
        if self.join is not None:
            tensor = ops.join(tensors, self.join)
        if self.weight_norm == "fold":
            tensor = ops.fold_weight_norm(*tensors)
        if self.batch_norm is not None:
            tensor, bias = fusing.folded(dict(zip(self.batch_norm, tensors, strict=True)), self.axis, self.epsilon)
        if self.from_shape is not None:
            tensor = ops.reshape(tensor, self.from_shape)
        if self.blocks and self.pick:
            tensor = fusing.picked(tensor, self.axis, self.blocks, self.pick)
        if self.transpose is not None:
            tensor = ops.transpose(tensor, range(len(tensor.shape))[::-1] if self.transpose is True else self.transpose)
        if self.flip is not None:
            tensor = ops.flip(tensor, self.flip)
        if self.reshape is not None:
            tensor = ops.reshape(tensor, self.reshape)
        if self.dtype is not None:
            tensor = ops.cast(tensor, DTYPES[self.dtype], name)
        if self.batch_norm is not None:
            return [tensor, ops.cast(bias, tensor.dtype, name)]
        if self.split is not None:
            return ops.split(tensor, self.split, len(self.to), self.sizes)
        return (
            ops.unfold_weight_norm(tensor, self.axis)
            if self.weight_norm == "unfold"
            else [tensor] * max(len(self.to), 1)
        )

    def inverse(self) -> "Rule":
        """For a rule that isn't a drop. Raises ValueError if it forgets something that going back needs."""
        if self.zeros is not None or self.batch_norm or self.pick:
            raise ValueError("`zeros`, `batch_norm` and `pick` can't be undone")
        first = self.takes[0]
        if self.sources and (self._wild or any(set(p.fields) != set(first.fields) for p in self.gives)):
            raise ValueError("`to` leaves out a part of the name")
        reshaped = self.reshape is not None or self.from_shape is not None
        if reshaped and (self.reshape is None or self.from_shape is None or self.transpose or self.flip):
            raise ValueError("a reshape is undone only by itself, and with `from_shape`")
        if self.dtype or self.repeat:
            raise ValueError("a cast or a repeat can't be undone")
        if (self.join is not None or self.split is not None) and self.join == self.split:
            raise ValueError("the first sizes are not recorded")
        order, flip = self.transpose, self.flip
        if isinstance(order, tuple):
            axes = [axis % len(order) for axis in order]
            order, flip = (
                tuple(map(axes.index, range(len(axes)))),
                flip and tuple(axes[axis] for axis in flip),
            )
        elif order and flip:
            flip = tuple(-1 - axis for axis in flip)
        changes = {
            "sources": tuple(pattern.typed_like(first) for pattern in self.gives),
            "to": self.sources,
            "join": self.split,
            "split": self.join,
            "weight_norm": {"fold": "unfold", "unfold": "fold", None: None}[self.weight_norm],
            "transpose": order,
            "flip": flip,
            "reshape": self.from_shape,
            "from_shape": self.reshape,
        }
        return Rule.model_validate(self.model_dump() | changes)
