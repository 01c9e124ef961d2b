"""A folder for any class of transformers or diffusers: the weights under their own names, and the config."""

from functools import partial
from pathlib import Path
from typing import Any

from portamento.families import LIBRARY
from portamento.families.companions import ADAPTER_CONFIG, files_under, language_model_files, optional_settings
from portamento.formats import limits
from portamento.formats.text import json_text
from portamento.targets.folders import weight_file
from portamento.targets.target import Bundle, Job, Target
from portamento.targets.usage import PRETRAINED
from portamento.tensors import Tensors
from portamento.tensors.dtypes import is_float

_COMPANIONS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".bpe", ".codes")
# A port with an adapter's config and not its weights would not load.
_NOT_COPIED = ("config.json", "portamento.json", "portamento-export.json", ADAPTER_CONFIG)


def companions_in(folder: Path) -> dict[str, Path]:
    """Each class has its own set of files for its tokenizer and its processor, so all that could be one go along."""
    configs = ("config.json", "tokenizer_config.json", "preprocessor_config.json", "processor_config.json")
    own_code = any("auto_map" in optional_settings(folder / name) for name in configs)
    endings = (*_COMPANIONS, ".py") if own_code else _COMPANIONS
    beside = {
        path.name: path
        for path in sorted(folder.iterdir())
        if path.suffix in endings and path.is_file() and path.stat().st_size <= limits.TEXT_BYTES
        if path.name not in _NOT_COPIED and not path.name.endswith(".index.json") and not path.name.startswith(".")
    }
    return beside | files_under(folder, "additional_chat_templates") | language_model_files(folder)


def with_dtype_of(tensors: Tensors, settings: dict[str, Any]) -> dict[str, Any]:
    """transformers loads a folder in the dtype that its config names."""
    floats = [tensor for tensor in tensors.values() if is_float(tensor.dtype)]
    if not floats:
        return settings
    dtype = max(floats, key=lambda tensor: tensor.size).dtype.name
    return settings | {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in settings}


def _plan(library: str, job: Job) -> Bundle:
    assert job.model is not None
    config, checked = job.model.config, LIBRARY.checked(job.model)
    if "head" in job.options:
        checked.notes.append("--option head was not used: this model keeps the class that its config names.")
    settings = dict(config.settings)
    settings.pop("_name_or_path", None)
    if library == "transformers":
        settings = with_dtype_of(checked.tensors, settings)
    copies = companions_in(config.folder) if config.folder else {}
    return Bundle(checked, [weight_file(library, checked.tensors, job)], {"config.json": json_text(settings)}, copies)


EXPORTERS: tuple[Target, ...] = (
    Target("transformers", partial(_plan, "transformers"), options={"head": str}, shards=True, usage=PRETRAINED),
    Target("diffusers", partial(_plan, "diffusers"), shards=True, usage=PRETRAINED),
)
