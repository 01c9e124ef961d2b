"""An adapter that brings a head of its own was trained in another class than the one that its base was saved from."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from portamento.recipes.ledger import Plan
from portamento.recipes.peft.adapter import Adapter
from portamento.recipes.peft.config import AdapterConfig

_ENDINGS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_ANY_ENDING = re.compile(r"(For[A-Z]\w+|(LMHead)?Model)$")


def trained_class(config: AdapterConfig, settings: Mapping[str, Any]) -> str | None:
    """PEFT records the class only where no task_type was given. `settings` are the base's config."""
    recorded = config.auto_mapping.get("base_model_class")
    if isinstance(recorded, str):
        return recorded
    if _stem(settings) and config.task_type in _ENDINGS:
        return _stem(settings) + _ENDINGS[config.task_type]
    return None


def _stem(settings: Mapping[str, Any]) -> str:
    """`Bert`, for a config that was saved from BertForMaskedLM."""
    match settings.get("architectures"):
        case [str(saved_from), *_]:
            return _ANY_ENDING.sub("", saved_from)
    return ""


def _part(name: str) -> str:
    return name.partition(".")[0]


def replaces_the_head(adapter: Adapter, base: Collection[str], settings: Mapping[str, Any]) -> bool:
    """Only the library's own classifiers are known to: a user's class may keep the old head beside its new one."""
    trained = trained_class(adapter.config, settings)
    classifiers = {_stem(settings) + ending for ending in _ENDINGS.values()}
    if trained not in classifiers or adapter.stored_names:  # a whole state dict has only the head that was trained
        return False
    return bool(set(map(_part, adapter.copies)) - set(map(_part, base)))


def without_old_head(base: Plan, adapter: Adapter, class_name: str) -> Plan:
    """A class of transformers is one part that it shares with its kin, and its head."""
    used = {_part(name) for name in (*adapter.factors, *adapter.copies, *adapter.originals)}
    plan = Plan()
    for name, tensor in base.tensors.items():
        if _part(name) in used:
            plan.put((name,), {name: tensor})
        else:
            plan.drop(name, f"the base's head, which the adapter's {class_name} doesn't have")
    return plan
