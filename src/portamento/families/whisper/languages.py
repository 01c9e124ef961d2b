"""The names by which people, and transformers' generation settings, call Whisper's languages."""

from portamento.families.whisper.ids import LANGUAGES
from portamento.families.whisper.token_names import code_in

_NAMES = (
    "english chinese german spanish russian korean french japanese portuguese turkish polish catalan dutch arabic "
    "swedish italian indonesian hindi finnish vietnamese hebrew ukrainian greek malay czech romanian danish hungarian "
    "tamil norwegian thai urdu croatian bulgarian lithuanian latin maori malayalam welsh slovak telugu persian latvian "
    "bengali serbian azerbaijani slovenian kannada estonian macedonian breton basque icelandic armenian nepali "
    "mongolian bosnian kazakh albanian swahili galician marathi punjabi sinhala khmer shona yoruba somali afrikaans "
    "occitan georgian belarusian tajik sindhi gujarati amharic yiddish lao uzbek faroese haitian pashto turkmen "
    "nynorsk maltese sanskrit luxembourgish myanmar tibetan tagalog malagasy assamese tatar hawaiian lingala hausa "
    "bashkir javanese sundanese cantonese"
)
_CODES = dict(zip(_NAMES.split(), LANGUAGES, strict=True)) | {
    "burmese": "my",
    "castilian": "es",
    "flemish": "nl",
    "haitian creole": "ht",
    "letzeburgesch": "lb",
    "mandarin": "zh",
    "moldavian": "ro",
    "moldovan": "ro",
    "panjabi": "pa",
    "pushto": "ps",
    "sinhalese": "si",
    "valencian": "ca",
}


def language_code(given: str) -> str:
    """`hi` for `Hindi`, `hi` or `<|hi|>`. What isn't a known name is taken for a code."""
    spelled = given.strip().lower()
    return _CODES.get(spelled, code_in(spelled))
