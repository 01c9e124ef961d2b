"""Where the files beside a port's weights say something other than the reference does."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from portamento.backends.live import LiveArtifact
from portamento.errors import PortamentoError
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.companions import find_preprocessor
from portamento.formats.folders import is_companion
from portamento.formats.text import json_text, read_settings
from portamento.mending.edits import ABSENT, NewFile, NewSetting, Remedy
from portamento.model import Artifact

Files = dict[str, Any]
"""By name: a file's settings, or its bytes."""

_SETTINGS = re.compile(r"(\w+_)?config\.json|special_tokens_map\.json|torchaudio\.json|(config|train|preprocess)\.yaml")
_NO_SETTINGS = re.compile(r".*\.onnx(.data)?|README\.md|(portamento|metadata|Manifest)\.json|coremldata\.bin")
_STATISTICS = re.compile(r".*cmvn.*|mean_std\.json")
# These say how a model was trained, saved or stored, or name code.
_IDLE = re.compile(
    r"_.*|.*_version|.*dropout.*|.*layerdrop|mask_(time|feature)_.*|initializer_range|init_std|(torch_)?dtype"
    r"|architectures|auto_map|name_or_path|use_cache|.*implementation.*|.*_file|.*_path|(optim|scheduler)(_conf)?"
)
_TABLES = re.compile(r"id2label|label2id|added_tokens_decoder|.*_to_id|.*_token")


def _files_in(folder: Path) -> Files:
    found: Files = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and is_companion(path.name) and not _NO_SETTINGS.fullmatch(path.name):
            with suppress(PortamentoError):  # a file that no library could read, and that the model did without
                found[path.name] = read_settings(path) if _SETTINGS.fullmatch(path.name) else path.read_bytes()
    return found


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=str))


def _wanted(reference: Artifact, port: Artifact, own: Files) -> Files:
    """What the port's files would hold, as far as the reference shows it."""
    if isinstance(reference, CheckpointArtifact):
        source = reference.model
        alike = not isinstance(port, CheckpointArtifact) or source.layout == port.model.layout
        if alike and source.files:
            return _files_in(source.files[0].parent)
        if isinstance(port, CheckpointArtifact) and source.family == port.model.family:
            described = _as_json(port.family.settings_files(source, port.model))
            return {
                name: own.get(name, {}) | one if _SETTINGS.fullmatch(name) else json_text(one).encode()
                for name, one in described.items()
                if _SETTINGS.fullmatch(name) or _parsed(own.get(name)) != one
            }
    elif reference.files and reference.files[0].suffix == port.files[0].suffix == ".onnx":
        return _files_in(reference.files[0].parent)
    config: Any = getattr(reference.native(), "config", None) if isinstance(reference, LiveArtifact) else None
    if "config.json" in own and hasattr(config, "to_diff_dict"):  # a live model of transformers
        stated = {key: value for key, value in config.to_dict().items() if key in own["config.json"]}
        return {"config.json": own["config.json"] | _as_json(stated | config.to_diff_dict())}
    return {}


def _parsed(data: bytes | None) -> Any:
    with suppress(ValueError):
        return json.loads(data or b"null")
    return data


def _differences(file: str, keys: tuple[str, ...], own: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[Remedy]:
    found: list[Remedy] = []
    for key in (key for key in {**wanted, **own} if not _IDLE.fullmatch(str(key))):
        old, new = own.get(key, ABSENT), wanted.get(key, ABSENT)
        if isinstance(old, dict) and isinstance(new, dict) and not _TABLES.fullmatch(str(key)):
            found += _differences(file, (*keys, key), old, new)
        elif old != new:
            found.append((NewSetting(file, (*keys, key), old, new),))
    return found


def _preprocessor_at(folder: Path) -> tuple[str, tuple[str, ...], dict[str, Any]] | None:
    """Its file, the keys that it is under there, and its arguments."""
    if (found := find_preprocessor(folder)) is None:
        return None
    path, arguments = found
    return path.name, tuple(key for key, value in read_settings(path).items() if value == arguments)[:1], arguments


def differing_settings(reference: Artifact, port: Artifact, folder: Path) -> list[Remedy]:
    """One remedy for each key, and one for all of a tokenizer's tables, which repeat each other."""
    own = _files_in(folder)
    wanted = _wanted(reference, port, own)
    found: list[Remedy] = []
    # transformers saves a feature extractor in either of two files, and reads only one.
    if place := _preprocessor_at(folder):
        processor = dict(wanted.get("processor_config.json", {}))
        nested = processor.pop("feature_extractor", None) or processor.pop("audio_processor", None)
        alone = wanted.pop("preprocessor_config.json", None)
        found += _differences(*place, nested or alone or (place[2] | _front_end(reference)))
        if wanted.pop("processor_config.json", None) and "processor_config.json" in own:
            kept = {key: own["processor_config.json"][key] for key in place[1]}
            wanted["processor_config.json"] = processor | kept
    tables = []
    for name, content in wanted.items():
        if isinstance(content, dict) and name in own:
            found += _differences(name, (), own[name], content)
        elif isinstance(content, dict):
            found += [(NewFile(name, json_text(content).encode()),)] if name.endswith(".json") else []
        elif _STATISTICS.fullmatch(name):
            found += [(NewFile(name, content),)] if content != own.get(name, content) else []
        elif _parsed(content) != _parsed(own.get(name)):
            tables.append(NewFile(name, content))
    return found + ([tuple(tables)] if tables else [])


def unmatched_config(reference: Artifact, port: Artifact, folder: Path) -> dict[str, Any]:
    """The port's config.json, if the reference has nothing to hold it to."""
    own = _files_in(folder)
    return {} if "config.json" in _wanted(reference, port, own) else own.get("config.json", {})


def _front_end(reference: Artifact) -> dict[str, Any]:
    """As a preprocessor's arguments, without what is only assumed."""
    front_end = reference.load().front_end
    if front_end is None or front_end.fbank:
        return {}
    guessed = {one.key for one in reference.assumptions if one.status != "confirmed"}
    names = {"normalize": "do_normalize", "sample_rate": "sampling_rate"}
    return {key: getattr(front_end, field) for field, key in names.items() if field not in guessed}
