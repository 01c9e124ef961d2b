"""What a file beside a model is, going by its name alone: none is opened, since it may have gigabytes."""

import os
import re
from enum import Enum
from pathlib import Path

from portamento.families.companions import ADAPTER_CONFIG


class FileKind(Enum):
    """Each value says why such a file is left out, when it is."""

    RECORD = "the record of an earlier port"
    HOUSEKEEPING = "version control, caches and hidden files"
    CARD = "the target has no place for a model card or a licence"
    ADAPTER = "an adapter, which is not merged: the port is the base model"
    LANGUAGE_MODEL = "a language model that this port doesn't load"
    TRAINING = "training state and logs"
    WEIGHTS = "other checkpoints, or the same weights in another format"
    CMVN = "CMVN statistics that this port doesn't hold"
    SETTINGS = "settings or labels that this port doesn't use"
    CODE = "code, which is never run"
    OTHER = "not known to be part of the model"


# The first that fits counts. A folder's name ends in a slash.
_NAMES = {
    FileKind.RECORD: r"portamento\.json",
    FileKind.HOUSEKEEPING: r"\..*|__pycache__/|__macosx/|thumbs\.db|desktop\.ini|.*\.(lock|pyc|tmp|incomplete)",
    FileKind.CARD: r"(readme|model_?card|licen[cs]e|copying|notice|citation|use_policy)([-_][\w-]+)?"
    r"((\.[\w-]+)?\.(md|txt|rst|cff|bib))?",
    FileKind.ADAPTER: r"adapter[_.].*|.*lora.*\.(safetensors|bin|pt|json)",
    FileKind.LANGUAGE_MODEL: r"language_model/|lm/|alphabet\.json|lexicon\..*|.*\.(arpa|klm|kenlm|fst)(\.\w+)?"
    r"|(lm|.*[_.-]lm|.*\dgram.*)\.(bin|binary)",
    FileKind.TRAINING: r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state).*|.*\.log"
    r"|.*_results\.json|events\.out\..*|(runs|logs?|lightning_logs|wandb|tensorboard)/",
    FileKind.WEIGHTS: r".*\.(safetensors|bin|pt|pth|ckpt|msgpack|npz|pdparams|pdopt|onnx|onnx[._]data|h5|ot|gguf"
    r"|tflite|nemo|jit|zip|index\.json)|checkpoint.*/|.*\.(mlpackage|mlmodelc)/",
    FileKind.CMVN: r".*cmvn.*|mean_std\..*",
    FileKind.SETTINGS: r".*(config|tokenizer|vocab|normalizer|tokens|units|hyperparams).*\.(json|ya?ml|txt)|train\.yaml"
    r"|dict\..*txt|merges\.txt|.*\.model",
    FileKind.CODE: r".*\.(py|sh|ipynb)",
}
_PATTERNS = {kind: re.compile(pattern, re.IGNORECASE | re.DOTALL) for kind, pattern in _NAMES.items()}


# Path's own methods raise where a folder can't be entered, and such a one is only to be named.
is_file = os.path.isfile
is_folder = os.path.isdir


def kind_of(path: Path) -> FileKind:
    name = path.name
    if is_folder(path):
        if is_file(path / ADAPTER_CONFIG):
            return FileKind.ADAPTER
        name += "/"
    return next((kind for kind, pattern in _PATTERNS.items() if pattern.fullmatch(name)), FileKind.OTHER)
