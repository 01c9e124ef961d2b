"""Recognise and read a Whisper model that has transformers' names."""

import json
from typing import Any

from portamento import extras
from portamento.families.companions import optional_settings
from portamento.families.whisper.config import FAMILY, OUTPUT_LAYER, Config, Generation, Stack
from portamento.families.whisper.ids import ids_by_size
from portamento.families.whisper.layout import Layout
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.model import Decoder, FrontEnd, LoadedModel, LoadOptions, Model
from portamento.recipes.ledger import Plan
from portamento.speech.log_mel import LogMel
from portamento.tensors import Checkpoint

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(b): b for b in _PRINTABLE} | {
    chr(256 + n): b for n, b in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


class TransformersLayout(Layout):
    name = "transformers"
    library = "transformers"

    def recognises(self, checkpoint: Checkpoint) -> bool:
        marks = ("model.encoder.conv1.weight", "model.decoder.layers.0.encoder_attn.q_proj.weight")
        return (
            all(name in checkpoint for name in marks)
            and checkpoint["model.decoder.embed_tokens.weight"].shape[0] > 51_000
        )

    def read(self, checkpoint: Checkpoint, load_options: LoadOptions) -> Model:
        folder = checkpoint.path.parent
        stated, generation = (optional_settings(folder / f"{name}.json") for name in ("config", "generation_config"))
        encoder, decoder = (
            Stack(*(stated[key] for key in (f"{side}_layers", f"{side}_attention_heads", f"{side}_ffn_dim", positions)))
            for side, positions in (("encoder", "max_source_positions"), ("decoder", "max_target_positions"))
        )
        ids = ids_by_size(stated["vocab_size"])
        tokenizer = None
        if (folder / "tokenizer.json").is_file():
            found = json.loads((folder / "tokenizer.json").read_bytes())
            pieces = sorted(found["model"]["vocab"], key=found["model"]["vocab"].get)[: ids.end]
            added = {token["id"]: token["content"] for token in found["added_tokens"]}
            tokenizer = Tokenizer(tuple(bytes(map(_BYTE_OF.__getitem__, piece)) for piece in pieces), added)
        config = Config(
            stated["d_model"],
            stated["vocab_size"],
            encoder,
            decoder,
            LogMel(stated["num_mel_bins"]),
            stated.get("activation_function", "gelu"),
            OUTPUT_LAYER not in checkpoint,
            ids,
            tokenizer,
            Generation(
                tuple(generation.get("suppress_tokens") or ()),
                tuple(generation.get("begin_suppress_tokens") or ()),
                tuple(map(tuple, generation.get("alignment_heads") or ())) or None,
            ),
            {"config.json": stated},
        )
        return Model(FAMILY, self.name, checkpoint, config, FrontEnd())

    def canonical(self, model: Model) -> Plan:
        plan = Plan()
        for name, tensor in model.checkpoint.items():
            plan.put((name,), {name.removeprefix("model."): tensor})
        return plan

    def loaded(self, model: Model, device: str | None) -> LoadedModel:
        _require_the_library()
        from portamento.families.whisper.transformers.runtime import loaded

        return loaded(model, device)

    def runtime(self, model: Model, threads: int) -> Decoder:
        _require_the_library()
        from portamento.families.whisper.transformers.runtime import runtime

        return runtime(model, threads)

    def native(self, model: Model) -> Any:
        _require_the_library()
        from portamento.families.whisper.transformers.runtime import network_of

        return network_of(model)


def _require_the_library() -> None:
    for package in ("torch", "transformers"):
        extras.require(package, "running a transformers model")
