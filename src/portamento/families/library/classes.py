"""Find a library's class, check tensors against it without allocating it, and load it."""

import copy
import importlib
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch

from portamento.backends.structure import leaves
from portamento.backends.torch import pretrained
from portamento.backends.torch.runner import to_torch
from portamento.errors import PortamentoError, first_line, some
from portamento.model import Model
from portamento.recipes.conform import conform
from portamento.recipes.ledger import Plan
from portamento.tensors import Shape, Tensor

_OLD_SPELLINGS = {
    ".weight_g": ".parametrizations.weight.original0",
    ".weight_v": ".parametrizations.weight.original1",
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
}
_COUNTS = re.compile(r"layers|blocks|depth")
_MOST_GUESSES = 60


def find_class(model: Model) -> Any:
    library = importlib.import_module(model.layout)
    with pretrained.quiet(library), suppress(ImportError, RuntimeError, KeyError):
        if model.layout == "diffusers":
            kind, base = getattr(library, model.config.class_name, None), library.ModelMixin
        elif model.config.class_name:
            kind, base = getattr(library, model.config.class_name, None), library.PreTrainedModel
            kind = kind or _inner_class(library, model)
        else:
            kind = library.MODEL_MAPPING[library.CONFIG_MAPPING[str(model.config.settings["model_type"])]]
            base = library.PreTrainedModel
        return kind if isinstance(kind, type) and issubclass(kind, base) else None
    return None


def _inner_class(library: Any, model: Model) -> Any:
    """A part that was saved by itself, such as an encoder, may be known only in its model's own module."""
    whole = library.MODEL_MAPPING[library.CONFIG_MAPPING[str(model.config.settings["model_type"])]]
    home = importlib.import_module(whole.__module__) if isinstance(whole, type) else None
    return getattr(home, model.config.class_name, None)


def _build(kind: Any, library: str, settings: dict[str, Any]) -> Any:
    """Parameters are not allocated. Buffers are, since a checkpoint need not hold them."""
    from accelerate import init_empty_weights

    settings = pretrained.trusted(settings)
    with pretrained.quiet(importlib.import_module(library)):
        if library == "diffusers":
            with init_empty_weights():
                return kind.from_config(settings)
        with torch.device("meta"):
            return kind(kind.config_class.from_dict(settings))


def _built(model: Model, kind: Any) -> Any:
    try:
        return _build(kind, model.layout, model.config.settings)
    except Exception as error:  # a config's values can make the library raise anything
        raise PortamentoError(
            f"the config doesn't build a {kind.__name__} ({first_line(error)})", "Check it."
        ) from error


def tied_names(model: Model, kind: Any) -> list[list[str]]:
    """The names of each weight that has several, in the class's order."""
    groups: dict[int, list[str]] = {}
    for name, tensor in _built(model, kind).state_dict(keep_vars=True).items():
        groups.setdefault(id(tensor), []).append(name)
    return [names for names in groups.values() if len(names) > 1]


def _respelled(name: str, known: Mapping[str, Any]) -> str:
    for pair in _OLD_SPELLINGS.items():
        for have, want in (pair, pair[::-1]):
            if name not in known and name.endswith(have) and name.removesuffix(have) + want in known:
                return name.removesuffix(have) + want
    return name


def _wanted(network: Any, found: Mapping[str, Tensor]) -> tuple[dict[str, Shape], set[str]]:
    """The shapes that the class needs, spelled as the checkpoint spells them, and the names it can do without."""
    state = network.state_dict(keep_vars=True)
    namings = [state]
    if prefix := getattr(network, "base_model_prefix", ""):
        namings.append({name.removeprefix(f"{prefix}."): tensor for name, tensor in state.items()})
    with suppress(Exception):  # transformers 5 saves some models under other names than it runs them under
        from transformers.core_model_loading import revert_weight_conversion

        namings += [revert_weight_conversion(network, dict(state))] if hasattr(network, "base_model_prefix") else []
    state = max(namings, key=lambda names: len(set(names) & set(found)))
    state = {_respelled(name, found): tensor for name, tensor in state.items()}
    present = {id(tensor) for name, tensor in state.items() if name in found}
    ignorable = getattr(network, "_keys_to_ignore_on_load_missing", None) or ()
    optional = {n for n, t in state.items() if id(t) in present or any(re.search(key, n) for key in ignorable)}
    return {name: tuple(tensor.shape) for name, tensor in state.items()}, optional


def _faults(network: Any, found: Mapping[str, Tensor]) -> int:
    wanted, optional = _wanted(network, found)
    wrong = sum(name not in wanted or wanted[name] != tensor.shape for name, tensor in found.items())
    return wrong + len(set(wanted) - set(found) - optional)


def _guesses(settings: dict[str, Any], wanted: Shape, found: Shape) -> Iterator[tuple[str, Any, Any]]:
    """Settings that might be behind a mismatch, each with the value that might mend it."""
    sizes = [(a, b) for a, b in zip(wanted, found, strict=False) if a != b]
    for path, value in leaves(settings):
        if type(value) is int and value > 0:
            yield from {(path, value, value * b // a) for a, b in sizes if a and value * b % a == 0 and a % value == 0}
            if not sizes and _COUNTS.search(path):
                yield from ((path, value, value + step) for step in (-1, 1))
        elif type(value) is bool and not sizes and "bias" in path:
            yield path, value, not value


def _blame(model: Model, kind: Any, network: Any, found: Mapping[str, Tensor], name: str) -> str:
    """The setting whose change makes the class fit the tensors best."""
    wanted = _wanted(network, found)[0]
    shapes = (wanted[name], found[name].shape) if name in wanted and name in found else ((), ())
    best, verdict = _faults(network, found), ""
    for path, value, other in list(_guesses(model.config.settings, *shapes))[:_MOST_GUESSES]:
        settings = branch = copy.deepcopy(model.config.settings)
        *parents, last = path.split(".")
        with suppress(Exception):  # a guess may not build at all
            for key in parents:
                branch = branch[int(key) if isinstance(branch, list) else key]
            branch[int(last) if isinstance(branch, list) else last] = other
            if (faults := _faults(_build(kind, model.layout, settings), found)) < best:
                fits = f"the tensors fit {other}" if shapes[0] or not faults else "the tensors fit another value"
                best, verdict = faults, f"The config has {path} = {value}, and {fits}."
    return verdict


def conform_to_class(model: Model, kind: Any) -> Plan:
    checkpoint, settings = model.checkpoint, model.config.settings
    for path, value in leaves(settings):
        if (
            type(value) is int
            and re.search(r"(layers|layers_per_block|depths?)(\.\d+)?$", path)
            and value > max(len(checkpoint), 100)
        ):
            raise PortamentoError(f"the config has {path} = {value}, more than there are tensors", "Check the config.")
    network = _built(model, kind)
    wanted, spelled = _wanted(network, checkpoint)[0], network.state_dict()
    rebuilt, plan = dict(network.named_buffers()), Plan()
    ignorable = getattr(network, "_keys_to_ignore_on_load_unexpected", None) or ()
    for name, tensor in checkpoint.items():
        if name not in wanted and (name in rebuilt or any(re.search(key, name) for key in ignorable)):
            plan.drop(name, f"{kind.__name__} makes it afresh, or ignores it")
        else:
            # diffusers doesn't take weight norm's other spelling, so write the class's own.
            own = _respelled(name, spelled) if model.layout == "diffusers" else name
            plan.put((name,), {own: tensor})
    wanted, optional = _wanted(network, plan.tensors)
    conform(
        plan.tensors,
        wanted,
        checkpoint.path,
        f"this {kind.__name__}",
        optional,
        blame=lambda name: _blame(model, kind, network, plan.tensors, name),
    )
    return plan


def load(model: Model, kind: Any) -> torch.nn.Module:
    """In float32: from its folder where that is the model, and from its tensors otherwise."""
    checkpoint, settings = model.checkpoint, model.config.settings
    tensors = conform_to_class(model, kind).tensors
    untouched = model.as_saved and not model.edited
    folder = checkpoint.path.parent if untouched and pretrained.is_plain_folder(checkpoint) else None
    state = {} if folder else {name: to_torch(tensor.read()) for name, tensor in tensors.items()}
    state = {name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in state.items()}
    if model.layout == "transformers":
        network, missing, _ = pretrained.load_transformers(kind, settings, folder or state)
    elif folder:
        with pretrained.quiet(importlib.import_module("diffusers")):
            network, report = kind.from_pretrained(
                folder, torch_dtype=torch.float32, use_safetensors=True, output_loading_info=True
            )
        missing = report["missing_keys"]
    else:
        network = _build(kind, model.layout, settings)
        missing = network.load_state_dict(state, strict=False, assign=True).missing_keys
    if missing:
        raise PortamentoError(f"{model.layout} finds no weights for {some(missing)}", "Check the config.")
    return network.eval()
