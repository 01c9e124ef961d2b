"""The settings that `generate` will use, less those that can't change what it returns."""

import inspect
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from portamento.backends.torch import pretrained
from portamento.errors import first_line
from portamento.formats.text import read_settings

# About speed, memory, or what is returned besides the tokens.
_IDLE = re.compile(
    r"_.*|transformers_version|.*cache.*|.*compile.*|output_.*|return_dict_in_generate|low_memory|prefill_chunk_size"
    r"|.*assistant.*|prompt_lookup_num_tokens|max_matching_ngram_size|target_lookbehind|continuous_batching_config"
)
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
_BEAMS = ("length_penalty", "early_stopping", "num_beam_groups", "diversity_penalty")
_SETS = ("suppress_tokens", "begin_suppress_tokens", "eos_token_id")


@cache
def _words_in(kind: Any) -> frozenset[str]:
    """Every word of the class's own code. A key that isn't the library's, and isn't among them, is never read."""
    modules = {base.__module__ for base in kind.__mro__ if ".models." in base.__module__}
    return frozenset(word for name in modules for word in re.findall(r"\w+", inspect.getsource(sys.modules[name])))


def generation_of(library: Any, kind: Any, folder: Path, config: dict[str, Any]) -> dict[str, Any]:
    """From generation_config.json, or else, as in the library, from the model's config."""
    path = folder / "generation_config.json"
    stated = read_settings(path) if path.is_file() else None
    try:
        if stated is None:
            loaded = library.GenerationConfig.from_dict(pretrained.trusted(config) | {"_from_model_config": True})
        else:
            loaded = library.GenerationConfig.from_dict(stated)
        values = loaded.to_dict()
    except (ValueError, TypeError, AttributeError) as error:
        return {"refused by transformers": first_line(error)}
    standard = library.GenerationConfig().to_dict()
    defaults: dict[str, Any] = getattr(library.GenerationConfig, "_get_default_generation_params", dict)()
    read = {key: value for key, value in values.items() if key in standard or key in _words_in(kind)}
    given = {key: value for key, value in read.items() if value is not None and value != []}
    return _without_idle(defaults | given)


def _without_idle(values: dict[str, Any]) -> dict[str, Any]:
    idle = {key for key, value in values.items() if value is None or value is False or _IDLE.fullmatch(key)}
    if not values.get("do_sample"):
        idle |= set(_SAMPLING) - ({"top_k"} if values.get("penalty_alpha") else set())
    if values.get("num_beams", 1) == 1:
        idle |= set(_BEAMS)
    if values.get("max_new_tokens"):
        idle.add("max_length")
    kept = {key: value for key, value in values.items() if key not in idle}
    if isinstance(ends := kept.get("eos_token_id"), (int, list)):
        kept["eos_token_id"] = [ends] if isinstance(ends, int) else ends
        kept.setdefault("pad_token_id", kept["eos_token_id"][0])
    if "bos_token_id" in kept:
        kept.setdefault("decoder_start_token_id", kept["bos_token_id"])
    for key in _SETS:
        if isinstance(ids := kept.get(key), list) and all(isinstance(index, int) for index in ids):
            kept[key] = sorted(set(ids))
    return kept
