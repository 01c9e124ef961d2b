"""The user's own class as an artifact: built, put in evaluation mode, and given its weights."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from traceback import extract_tb
from types import ModuleType
from typing import Any

from portamento.backends.harness import Harness
from portamento.backends.live import LiveArtifact, runner_for
from portamento.backends.saved import fill, saved_by
from portamento.errors import MissingExtra, PortamentoError, first_line, raise_if_out_of_memory, some, suggest
from portamento.extras import EXTRA_OF
from portamento.formats.reads import files_read, note_read, noting_reads
from portamento.model import (
    Artifact,
    CannotRun,
    LoadedModel,
    LoadOptions,
    Rounding,
)
from portamento.sources.adapter_files import AdapterFiles
from portamento.sources.adapting_live import merge_into
from portamento.sources.fitting import fit
from portamento.sources.source import CLASS
from portamento.sources.tracebacks import is_installed, is_ours, their_traceback
from portamento.sources.user_code import ClassName, UserCode
from portamento.sources.user_runner import UserRunner
from portamento.tensors import Checkpoint, Tensor, Tensors

_GUARD_THE_SCRIPT = 'Put what the file does as a script under `if __name__ == "__main__":`.'


def _is_model(value: Any) -> bool:
    try:
        runner_for(value, Harness())
    except PortamentoError:
        return False
    return True


class ClassArtifact(LiveArtifact):
    weights_file: Checkpoint | None = None
    """What --weights loaded into it."""

    def __init__(self, named: ClassName, constants: Mapping[str, Any]) -> None:
        self.named, self.code = named, UserCode(named)
        self.failures: dict[str, list[str]] = {}
        """The user's traceback for each error of a run, by its first line."""
        with noting_reads():
            with self._building("importing"):
                module = self.code.imported()
                made = self._find(module)
            self.is_class = isinstance(made, type)
            with self._building("building"):
                model = made if _is_model(made) else self._call(made)
                model.eval()
            self.read = files_read()
            """What its code opened on the way."""
        home = vars(module).get("__file__")
        self.files = tuple(dict.fromkeys([*([Path(home)] if home else []), *self.code.files]))
        note_read([*self.read, *self.files])
        super().__init__(model, constants)
        self._require_values()
        if saved_by(self._runner).paths:
            self.notes = (f"{named} got no --weights. Unless its own code loads them, its weights are random.",)

    def _require_values(self) -> None:
        try:
            for tensor in sorted(self.weights().values(), key=lambda tensor: tensor.size)[:1]:
                tensor.read()
        except RuntimeError as error:
            raise PortamentoError(
                f"{self.named} has tensors with no values ({first_line(error)})",
                "Name a function that builds it on a real device, and calls it once if it has lazy layers.",
            ) from error

    def _traceback(self, error: BaseException) -> list[str]:
        return their_traceback(error, "" if self.named.file else self.named.home.partition(".")[0])

    @contextmanager
    def _building(self, step: str) -> Iterator[None]:
        subject = f"{step} {self.named.home if step == 'importing' else self.named}"
        try:
            with self.code.running():
                yield
        except PortamentoError:
            raise
        except SystemExit as error:
            problem = f"{subject} called sys.exit({error.code!r})"
            raise PortamentoError(problem, *self._traceback(error), _GUARD_THE_SCRIPT) from error
        except Exception as error:
            raise_if_out_of_memory(error)
            absent = error.name if isinstance(error, ModuleNotFoundError) else None
            if absent and not self.named.file and f"{self.named.home}.".startswith(f"{absent}."):
                raise PortamentoError(
                    f"{self.named} does not exist: it is no path, and there is no module {absent}",
                    "Install the module, or name its file: path/to/model.py:NAME",
                ) from error
            problem = f"{subject} raised {first_line(error)}"
            package = (absent or "").partition(".")[0]
            if sys.modules.get(package) is None and (extra := EXTRA_OF.get(package)):
                advice = f"Install it with: pip install 'portamento[{extra}]'"
                raise MissingExtra(problem, *self._traceback(error), advice) from error
            raise PortamentoError(problem, *self._traceback(error)) from error

    def _find(self, module: ModuleType) -> Any:
        found: Any = module
        for part in self.named.name.split("."):
            if not hasattr(found, part):
                own = [key for key, one in vars(module).items() if getattr(one, "__module__", "") == module.__name__]
                raise PortamentoError(
                    f"{self.named.home} has no {self.named.name}",
                    suggest(part, dir(found)),
                    f"It defines {some(own, 12)}." if own else "Name a class or a function that it defines.",
                )
            found = getattr(found, part)
        return found

    def _call(self, factory: Any) -> Any:
        if callable(factory) and (needed := _required_arguments(factory)):
            call = f"{self.named.name}({', '.join(f'{name}=...' for name in needed)})"
            raise PortamentoError(
                f"{self.named} needs arguments ({some(needed, 8)}), and is called with none",
                f"Write a factory, such as `def build(): return {call}`, and name that: FILE.py:build",
            )
        model = factory() if callable(factory) else factory
        if not _is_model(model):
            raise PortamentoError(
                f"{self.named} gives a {type(model).__name__}, which is not a model that can be run",
                "Name a module of torch, Flax NNX, Paddle or MLX, or a function that returns one.",
            )
        return model

    def fill(self, checkpoint: Checkpoint, load_options: LoadOptions) -> None:
        """Load it strictly."""
        fitted = fit(checkpoint, load_options, saved_by(self._runner), self._runner.as_saved(), str(self.named))
        fill(self._runner, fitted.tensors)
        self.weights_file, self.notes = checkpoint, tuple(fitted.notes)
        self.files = (*self.files, checkpoint.path, *checkpoint.files)

    def adapt(self, adapter: AdapterFiles) -> None:
        self.notes = (*self.notes, *merge_into(self._runner, adapter, str(self.named)))
        self.files = (*self.files, *adapter.files)

    def checkpoint(self, aliases: bool = True) -> Checkpoint:
        """Its tensors as its own library would save them. Without `aliases`, a tied weight has one name."""
        saved, own = saved_by(self._runner), self._runner.as_saved()
        if saved.opaque:
            raise PortamentoError(
                f"{self.named} saves {some(saved.opaque)} in a form of its own",
                "Save it with its own library, and give that file.",
            )
        tensors = {name: own[path] for name, path in saved.paths.items() if aliases or name == path}
        path, *files = self.files or (Path(self.named.home),)
        return Checkpoint(tensors, CLASS, path, files=tuple(files))

    def runner(self) -> UserRunner:
        return UserRunner(self._runner, self.running)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return self.as_user_code(super().load(device, threads))

    def rounding(self) -> Rounding | None:
        rounding = super().rounding()
        if rounding is None or rounding.without is None:
            return rounding
        return replace(rounding, without=partial(_Copy, self, rounding.without))

    def as_user_code(self, loaded: LoadedModel) -> LoadedModel:
        return replace(loaded, runner=UserRunner(loaded.runner, self.running))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around a run. Most errors are expected ones, of a variation, so the traceback is only kept."""
        try:
            with self.code.running():
                yield
        except CannotRun as error:
            if error.__cause__ and str(error) not in self.failures:
                self.failures[str(error)] = self._traceback(error.__cause__)
            raise
        except (SystemExit, OSError) as error:
            frames = [one.filename for one in extract_tb(error.__traceback__)]
            if is_ours(next(file for file in frames[::-1] if is_ours(file) or not is_installed(Path(file)))):
                raise
            self.failures[first_line(error)] = self._traceback(error)
            raise CannotRun(first_line(error)) from error


def _required_arguments(factory: Any) -> list[str]:
    try:
        # Flax's classes are called through a metaclass that takes anything.
        declared = inspect.signature(partial(factory.__init__, None) if isinstance(factory, type) else factory)  # type: ignore[misc]
    except ValueError:
        return []
    named = (one for one in declared.parameters.values() if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD))
    return [one.name for one in named if one.default is one.empty]


class _Copy(Artifact):
    """The class with its rounding taken out."""

    def __init__(self, original: ClassArtifact, without: Any, exact: Mapping[str, Tensor]) -> None:
        self._original = original
        self._inner: Artifact = without(exact)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return self._original.as_user_code(self._inner.load(device, threads))

    def native(self) -> Any:
        return self._inner.native()

    def weights(self) -> Tensors:
        return self._inner.weights()


@contextmanager
def showing_tracebacks(*models: Any) -> Iterator[None]:
    """An error that quotes what a user's class raised gets that traceback. Give the reference, then the port."""
    try:
        yield
    except PortamentoError as error:
        suspects = models[::-1] if error.problem.startswith("the port") else models
        failures = (item for model in suspects if isinstance(model, ClassArtifact) for item in model.failures.items())
        if lines := next((lines for quoted, lines in failures if quoted in error.problem), None):
            raise PortamentoError(error.problem, *lines, *error.advice) from None
        raise
