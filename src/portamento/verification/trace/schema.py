"""The JSON of a trace. These classes are the format, so they share nothing with the ones that a program uses.

A version that was released is never edited: add the next one, and a step to `upgraded`.
"""

import re
from typing import Any, Literal

from pydantic import BaseModel

VERSION = 2
KEY = "portamento.trace"
INPUT, EARLIER, WEIGHT, CONSTANT = "input/", "earlier/", "weight/", "constant/"


class LayerV1(BaseModel):
    kind: str
    leaf: bool = True
    role: str | None = None


class FrontEndV1(BaseModel):
    sample_rate: int
    normalize: bool
    normalize_eps: float
    fbank: dict[str, float] | None


class VocabularyV1(BaseModel):
    tokens: tuple[str, ...]
    blank: int
    delimiter: str | None
    lower_case: bool
    conflict: str


class AssumptionV1(BaseModel):
    key: str
    value: Any
    reason: str
    override: str
    status: Literal["untested", "unconfirmed", "confirmed"]


class _CaseCommon(BaseModel):
    name: str
    items: tuple[str, ...]
    error: str
    inputs: list[str]
    values: list[str]
    """In the order that they were computed."""
    gradients: list[str]
    noise: dict[str, tuple[float, float]]
    """The largest magnitude, and the root mean square."""


class _HeaderCommon(BaseModel):
    version: int
    implementation: str
    stand_in: bool
    padding_caveat: str
    log_probabilities: bool
    layers: dict[str, LayerV1]
    constants: dict[str, Any]
    """The arguments of the traced call that weren't arrays."""
    front_end: FrontEndV1 | None
    vocabulary: VocabularyV1 | None
    assumptions: tuple[AssumptionV1, ...]
    libraries: dict[str, str]


class CaseV1(_CaseCommon):
    derived: bool


class HeaderV1(_HeaderCommon):
    cases: list[CaseV1]
    labelled: bool


class CaseV2(_CaseCommon):
    variation: Literal["length", "batch", "level", "state", "repeat"] | None
    place: int
    """In the order of running. The file has what the user gave first."""
    length: int = 0
    extreme: bool = False
    reference_only: bool = False
    earlier: int = 0
    """Calls that came before it, whose inputs are under `earlier/0/`, `earlier/1/`, ..."""
    rounding: dict[str, tuple[float, float]] = {}
    """For a lossy model: how far its rounding moves each value."""


class SettingV2(BaseModel):
    part: Literal["input", "vocabulary", "decoding"]
    value: Any
    presumed: bool


class HeaderV2(_HeaderCommon):
    cases: list[CaseV2]
    task: str
    framework: str
    auxiliary: list[str]
    listed: list[str] = []
    normalises: float | None = None
    rounding: str = ""
    """Its scheme, if the model is lossy."""
    settings: dict[str, SettingV2] = {}
    owners: dict[str, list[str]] = {}
    """Each layer's own weights, which are under `weight/`."""
    epsilons: dict[str, float] = {}


# Version 1 didn't record which outputs were a library's own, so they are known by their usual names.
_AUXILIARY_V1 = re.compile(
    r"(\w+_)?(loss(_\w+)?|hidden_states|attentions|past_key_values|last_hidden_state|logits_\w+)(\..*)?"
    r"|extract_features|encoder_out|(r_)?decoder_logits|frame_lengths|encoder_mask|encoder_lengths"
)


def upgraded(stored: dict[str, Any]) -> HeaderV2:
    return (
        _from_version_1(HeaderV1.model_validate(stored)) if stored["version"] == 1 else HeaderV2.model_validate(stored)
    )


def _from_version_1(header: HeaderV1) -> HeaderV2:
    items = {name for case in header.cases for name in case.items}
    cases = []
    for place, case in enumerate(header.cases):
        batched = case.items or case.name == "another batch size" or (case.name in items and "alone" in case.name)
        variation = ("batch" if batched else "length") if case.derived else None
        # A padded batch was run after its items.
        after = place + len(header.cases) if case.items else place
        cases.append(CaseV2.model_validate(case.model_dump() | {"variation": variation, "place": after}))
    outputs = [name.removeprefix("output/") for name in header.cases[0].values if name.startswith("output/")]
    changed = {
        "cases": cases,
        "task": "ctc" if header.labelled else "signal",
        "framework": "mil" if "Core ML" in header.implementation else "",
        "auxiliary": [name for name in outputs if _AUXILIARY_V1.fullmatch(name)],
    }
    return HeaderV2.model_validate(header.model_dump() | changed)


def case_prefix(number: int) -> str:
    return f"case{number}/" if number else ""
