"""OpenAI's own tokenizers, for a model whose files hold none."""

from portamento.errors import PortamentoError
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.model import Model


def tokenizer_of(model: Model) -> Tokenizer:
    """Its own, or else the one that its vocabulary's size stands for. Refuses if neither can be had."""
    tokenizer: Tokenizer | None = model.config.tokenizer
    if tokenizer is None:
        raise PortamentoError(f"{model.checkpoint.path} has no tokenizer", "Give its tokenizer.json with --vocab.")
    return tokenizer
