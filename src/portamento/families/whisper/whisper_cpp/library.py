"""whisper.cpp itself, as pywhispercpp ships it.

That binding runs the whole pipeline, but gives no logits. For those the library's C functions are called directly.
"""

import ctypes
import os
import weakref
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import _pywhispercpp as binding
import numpy as np
from pywhispercpp.model import Model as PythonModel

from portamento.model.decoder import Dictated
from portamento.model.runner import CannotRun
from portamento.tensors import Array

_ERROR_LEVEL = 4
_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_errors: list[str] = []


class _ContextSettings(ctypes.Structure):
    """The start of whisper_context_params, with room for all that follows in any version."""

    _fields_ = (("use_gpu", c_bool), ("flash_attn", c_bool), ("rest", ctypes.c_uint64 * 64))


@_Logger
def _log(level: int, text: bytes, _: int) -> None:
    if level == _ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "whisper_version": (c_char_p,),
    "whisper_log_set": (None, _Logger, c_void_p),
    "whisper_context_default_params": (_ContextSettings,),
    "whisper_init_from_file_with_params": (c_void_p, c_char_p, _ContextSettings),
    "whisper_free": (None, c_void_p),
    "whisper_n_vocab": (c_int, c_void_p),
    "whisper_n_text_ctx": (c_int, c_void_p),
    "whisper_set_mel": (c_int, c_void_p, np.ctypeslib.ndpointer(np.float32, 2, flags="C"), c_int, c_int),
    "whisper_encode": (c_int, c_void_p, c_int, c_int),
    "whisper_decode": (c_int, c_void_p, np.ctypeslib.ndpointer(np.int32, 1, flags="C"), c_int, c_int, c_int),
    "whisper_get_logits": (POINTER(c_float), c_void_p),
}


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(binding.__file__)  # whose symbols include those of the libraries that it needs
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def version() -> str:
    return str(_library().whisper_version().decode())


def _listen() -> None:
    """whisper.cpp prints nothing from now on, and its errors are kept."""
    _errors.clear()
    _library().whisper_log_set(_log, None)


def _check(failed: object, step: str) -> None:
    if failed:
        raise CannotRun(f"whisper.cpp failed to {step}: {_errors[0] if _errors else 'it gives no reason'}")


def python_model(path: Path) -> Any:
    """pywhispercpp's own object, with its own defaults."""
    _listen()
    model = PythonModel(str(path))
    _check(_errors, "load the file")
    return model


class Pipeline:
    """From samples to text."""

    def __init__(self, path: Path, threads: int) -> None:
        _listen()
        settings = binding.whisper_context_default_params()
        settings.use_gpu = False
        settings.flash_attn = False  # with it, the attentions also see the padding of their caches
        self._context = binding.whisper_init_from_file_with_params(os.fsencode(path), settings)
        _check(_errors, "load the file")  # the binding hides the null pointer that says so
        weakref.finalize(self, binding.whisper_free, self._context)
        self._threads = threads

    @property
    def multilingual(self) -> bool:
        return bool(binding.whisper_is_multilingual(self._context))

    def token(self, name: str) -> int:
        """By whisper.cpp's name for it, such as `eot`."""
        return int(getattr(binding, f"whisper_token_{name}")(self._context))

    def languages(self) -> dict[str, int]:
        """It has a token for each that it knows, whether or not the model does."""
        numbers = range(binding.whisper_lang_max_id() + 1)
        return {binding.whisper_lang_str(n): binding.whisper_token_lang(self._context, n) for n in numbers}

    def dictate(self, samples: Array, language: str | None, translate: bool) -> Dictated:
        """Without a language, it detects one."""
        settings = binding.whisper_full_default_params(binding.WHISPER_SAMPLING_GREEDY)
        settings.n_threads = self._threads
        settings.language = language or "auto"
        settings.translate = translate
        settings.no_timestamps = True
        settings.temperature_inc = 0.0  # no fallback
        settings.print_progress = False
        samples = np.ascontiguousarray(samples, np.float32)
        _listen()
        _check(binding.whisper_full(self._context, settings, samples, samples.size), "transcribe")
        segments = range(binding.whisper_full_n_segments(self._context))
        text = b"".join(binding.whisper_full_get_segment_text(self._context, n) for n in segments)
        tokens = sum(binding.whisper_full_n_tokens(self._context, n) for n in segments)
        return Dictated(text.decode(errors="replace").strip(), tokens)


class NativeNetwork:
    """From features and tokens to logits. It keeps one window and one text."""

    def __init__(self, path: Path, threads: int) -> None:
        _listen()
        self._library = _library()
        settings = self._library.whisper_context_default_params()
        settings.use_gpu = False
        settings.flash_attn = False
        self._context = self._library.whisper_init_from_file_with_params(os.fsencode(path), settings)
        _check(not self._context, "load the file")
        weakref.finalize(self, self._library.whisper_free, self._context)
        self._vocabulary = self._library.whisper_n_vocab(self._context)
        self._positions = self._library.whisper_n_text_ctx(self._context)
        self._threads = threads

    def encode(self, features: Array) -> None:
        mels, frames = features.shape
        _listen()
        features = np.ascontiguousarray(features, np.float32)
        _check(self._library.whisper_set_mel(self._context, features, frames, mels), "take the features")
        _check(self._library.whisper_encode(self._context, 0, self._threads), "encode")

    def logits(self, tokens: Sequence[int], past: int) -> Array:
        """After the last of `tokens`, which follow the first `past` tokens of the text so far."""
        # ggml would abort on a row that a table doesn't have.
        if past + len(tokens) > self._positions:
            raise CannotRun(f"whisper.cpp has only {self._positions} positions for this model's text")
        if not 0 <= min(tokens) <= max(tokens) < self._vocabulary:
            raise CannotRun(f"whisper.cpp has only {self._vocabulary:,} tokens for this model")
        given = np.array(tokens, np.int32)
        _check(self._library.whisper_decode(self._context, given, given.size, past, self._threads), "decode")
        rows = np.ctypeslib.as_array(self._library.whisper_get_logits(self._context), (given.size, self._vocabulary))
        return np.array(rows[-1])
