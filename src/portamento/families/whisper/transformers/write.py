"""Write a Whisper model as a folder of transformers."""

from typing import Any

from portamento.errors import PortamentoError
from portamento.families.library.exporters import companions_in, with_dtype_of
from portamento.families.whisper.config import OUTPUT_LAYER
from portamento.families.whisper.source import canonical_of
from portamento.families.whisper.tokenizer_files import COMPANIONS
from portamento.families.whisper.transformers.files import (
    PREPROCESSOR,
    Files,
    folder_files,
    generation_file,
    tokenizer_files,
)
from portamento.families.whisper.transformers.generation import GENERATION
from portamento.families.whisper.transformers.names import PREFIX, stored_name, to_canonical
from portamento.families.whisper.transformers.reading import CONFIG, LAYOUT, TransformersParts, saved_of
from portamento.families.whisper.transformers.settings import config_json, preprocessor_settings
from portamento.formats.text import json_text
from portamento.model import Model
from portamento.recipes.ledger import Plan
from portamento.targets.folders import weight_file
from portamento.targets.target import Bundle, Job, Target
from portamento.targets.usage import PRETRAINED
from portamento.tensors.dtypes import FLOAT16, FLOAT32


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    config = job.model.config
    saved = saved_of(config) if job.model.layout == LAYOUT else None
    settings: dict[str, Any] = config_json(config)
    if saved is None:
        canonical = canonical_of(job)
        texts, copies, notes = folder_files(job)
    else:
        # An output layer that only began as a copy of the embedding may be trained further.
        apart = (saved.settings or {}).get("tie_word_embeddings") is False
        canonical = to_canonical(job.checkpoint, config.tied and not apart)
        if OUTPUT_LAYER in canonical.tensors:
            settings["tie_word_embeddings"] = False
        texts, copies, notes = _own_files(job, job.model, saved)
    named = Plan(notes=notes)
    for name, tensor in canonical.tensors.items():
        named.put((name,), {stored_name(name, PREFIX): tensor})
    if "head" in job.options:
        notes.append("--option head was not used: this model keeps the class that its config names.")
    settings = with_dtype_of(named.tensors, settings)
    # transformers rounds every tensor to the config's dtype as it loads, and a ggml file's vectors are float32.
    if saved is None and not job.dtype and {FLOAT16, FLOAT32} <= {tensor.dtype for tensor in job.checkpoint.values()}:
        settings["dtype"] = "float32"
    texts[CONFIG] = json_text(settings)
    return Bundle(canonical.then(named), [weight_file(LAYOUT, named.tensors, job)], texts, copies)


def _own_files(job: Job, model: Model, saved: TransformersParts) -> Files:
    """A folder's go along as they are. What it lacks is added, where that is known."""
    config = model.config
    copies = companions_in(saved.folder) if saved.folder else {}
    in_whole_seconds = config.features.window_samples % config.features.sample_rate == 0  # as the extractor needs
    if not config.hears_speech or config.obstacles or not in_whole_seconds:
        return {}, copies, []
    texts: dict[str, str] = {}
    notes: list[str] = []
    if saved.settings is None or saved.folder is None:
        texts, notes = generation_file(job)
    elif not config.heads_fit:
        notes.append(f"{GENERATION} goes along as it is, but its alignment heads are not in this model's decoder.")
    if not saved.states_features or saved.folder is None:
        texts[PREPROCESSOR] = json_text(preprocessor_settings(config))
    own = config.tokenizer and config.tokenizer.files[0].parent == saved.folder
    if not own and saved.default_ids:
        notes.append("No tokenizer was written: it would contradict the ids that the config states.")
    elif not own:
        try:
            written, taken, _ = tokenizer_files(model)
        except PortamentoError as error:
            notes.append(f"No tokenizer was written: {error.problem}. {' '.join(error.advice)}")
        else:
            copies = {name: path for name, path in copies.items() if name not in COMPANIONS} | taken
            texts |= written
    return texts, {name: path for name, path in copies.items() if name not in texts}, notes


TRANSFORMERS = Target(LAYOUT, _plan, options={"head": str}, shards=True, usage=PRETRAINED)
