"""Source folders as people have them."""

import json

import transformers
from tiny import transformers_model

LABELS = ["<pad>", "<s>", "</s>", "<unk>", *"|ABCDEFG'."]


def put(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def wav2vec2(folder, labels=LABELS, kind="Wav2Vec2CTCTokenizer", added=(), **arguments):
    put(folder, "vocab.json", text=json.dumps({label: index for index, label in enumerate(labels)}))
    tokenizer = getattr(transformers, kind)(str(folder / "vocab.json"), **arguments)
    tokenizer.add_tokens(list(added))
    model = transformers_model(vocab_size=len(labels) + len(added), num_hidden_layers=1)
    for part in (model, tokenizer, transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)):
        part.save_pretrained(folder)
    return folder


def fates(result, kind):
    return {part.name: part.action for part in result.parts if part.kind == kind}
