"""A recipe: rules in order, of which the first that matches a tensor takes it."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, ValidationError

from portamento.errors import PortamentoError, some, suggest
from portamento.formats.text import read_yaml
from portamento.recipes.index import PatternIndex
from portamento.recipes.ledger import Plan
from portamento.recipes.rule import Rule
from portamento.tensors import Tensor, ops
from portamento.tensors.dtypes import DTYPES

VERSION = 1


class Unmatched(PortamentoError):
    """Tensors that no rule takes."""

    def __init__(self, recipe: str, names: list[str]) -> None:
        super().__init__(
            f"no rule of {recipe} takes {some(names)}",
            "Every tensor has to be used, or dropped with a reason. Add a rule, or `unmatched: keep`.",
        )
        self.names = names


class Recipe(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    version: Literal[1]
    description: str = ""
    unmatched: Literal["refuse", "keep"] = "refuse"
    rules: tuple[Rule, ...]

    def for_variant(self, traits: Collection[str]) -> "Recipe":
        def counts(rule: Rule) -> bool:
            return not rule.when or (rule.when.removeprefix("not ") in traits) != rule.when.startswith("not ")

        return self.model_copy(update={"rules": tuple(filter(counts, self.rules))})

    def inverse(self) -> "Recipe":
        """The way back for every tensor that isn't dropped."""
        rules = []
        for number, rule in enumerate(self.rules, 1):
            try:
                rules += [] if rule.drop else [rule.inverse()]
            except ValueError as error:
                raise PortamentoError(f"rule {number} can't be run backwards: {error}") from error
        return self.model_copy(update={"rules": tuple(rules)})

    def apply(self, tensors: Mapping[str, Tensor], title: str = "the recipe", strict: bool = False) -> Plan:
        """Plan the result. With `strict`, a rule that takes nothing is an error: it is usually a typing slip."""
        plan, used, unmatched = Plan(), set(), []
        taken: set[str] = set()
        firsts = self._first_rules(tensors)
        for name in tensors:
            if name in taken:
                continue
            if name not in firsts:
                unmatched.append(name)
                plan.put((name,), {name: tensors[name]})
                continue
            number, fields = firsts[name]
            rule = self.rules[number - 1]
            used.add(number)
            if rule.drop:
                plan.drop(name, rule.reason)
                continue
            sources = tuple(pattern.fill(fields) for pattern in rule.takes) if len(rule.sources) > 1 else (name,)
            for source in sources:
                if source not in tensors or source in taken or firsts.get(source, (0,))[0] != number:
                    fault = "another rule takes it" if source in tensors else "the checkpoint doesn't have it"
                    raise PortamentoError(
                        f"rule {number} of {title} needs {source} beside {name}, but {fault}",
                        "To see what the checkpoint holds: portamento inspect SOURCE --tensors",
                    )
            taken.update(sources)
            targets = [pattern.fill(fields) for pattern in rule.gives] or [name]
            try:
                results = rule.transform([tensors[source] for source in sources], name)
                if len(set(targets)) < len(targets):
                    raise ValueError("`to` has the same name twice")
            except ValueError as error:
                raise PortamentoError(
                    f"rule {number} of {title} doesn't fit {name}: {error}", "Mend the rule."
                ) from error
            plan.put(sources, dict(zip(targets, results, strict=True)), rule.operations)
        for number, rule in enumerate(self.rules, 1):
            if rule.zeros is not None:
                zeros = ops.constant(rule.zeros, DTYPES[rule.dtype or "float32"])
                for name in (pattern.fill({}) for pattern in rule.gives):
                    if name in plan.tensors:
                        raise PortamentoError(f"rule {number} of {title} fills {name} a second time", "Mend the rule.")
                    plan.make(name, zeros, rule.reason or "zeros")
            elif strict and number not in used and not rule.optional:
                raise PortamentoError(
                    f"rule {number} of {title} takes no tensor: {rule.takes[0].text}",
                    suggest(rule.takes[0].text, unmatched or tensors),
                    "A pattern matches a whole name, and earlier rules go first.",
                    "If this is intended, add `optional: true`.",
                )
        if unmatched and self.unmatched == "refuse":
            raise Unmatched(title, unmatched)
        return plan

    def _first_rules(self, names: Collection[str]) -> dict[str, tuple[int, dict[str, str]]]:
        """For each name that a rule takes: the rule's number, and the text of its placeholders."""
        patterns = [(number, pattern) for number, rule in enumerate(self.rules, 1) for pattern in rule.takes]
        index = PatternIndex(pattern.pieces for _, pattern in patterns)
        firsts = {}
        for name in names:
            for place in index.candidates(name):
                number, pattern = patterns[place]
                if (fields := pattern.match(name)) is not None:
                    firsts[name] = number, fields
                    break
        return firsts

    def as_data(self) -> dict[str, Any]:
        data = self.model_dump(mode="json", by_alias=True, exclude_defaults=True)
        for rule in data["rules"]:
            rule |= {key: rule[key][0] for key in ("from", "to", "keep", "drop") if len(rule.get(key, ())) == 1}
            if "pick" in rule:
                rule["pick"] = [pick[0] if len(pick) == 1 else pick for pick in rule["pick"]]
        return data

    def as_yaml(self, remarks: Collection[str] = ()) -> str:
        """With `remarks` as comments at the top."""

        class Dumper(yaml.SafeDumper):
            def represent_str(self, text: str) -> yaml.ScalarNode:
                # In any other style, a line break such as U+0085 is read back as a space.
                return self.represent_scalar("tag:yaml.org,2002:str", text, None if text.isprintable() else '"')

            def represent_list(self, items: Any) -> yaml.SequenceNode:
                numbers = all(isinstance(item, (int, list)) for item in items)
                return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=numbers)

        Dumper.add_representer(list, Dumper.represent_list)
        Dumper.add_representer(str, Dumper.represent_str)
        comments = "".join(f"# {_printable(remark)}\n" for remark in remarks)
        return comments + yaml.dump(self.as_data(), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=200)


def _printable(text: str) -> str:
    """YAML allows no control character, even in a comment."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _lower_keys(data: Any) -> Any:
    if isinstance(data, dict):
        return {str(key).strip().lower().replace("-", "_"): _lower_keys(value) for key, value in data.items()}
    return [_lower_keys(item) for item in data if item is not None] if isinstance(data, list) else data


def load_recipe(path: Path) -> Recipe:
    data = _lower_keys(read_yaml(path))
    if not isinstance(data, dict) or "version" not in data:
        raise PortamentoError(f"{path} is not a recipe", f"A recipe starts with `version: {VERSION}` and `rules:`.")
    if str(data["version"]) not in (f"{VERSION}", f"{VERSION}.0"):
        raise PortamentoError(
            f"{path} is a recipe of version {data['version']}, and this Portamento reads version {VERSION}",
            "Upgrade Portamento.",
        )
    try:
        return Recipe.model_validate(data | {"version": VERSION})
    except ValidationError as error:
        raise _explain(path, error.errors()[0]) from error


def _explain(path: Path, fault: Any) -> PortamentoError:
    place = fault["loc"]
    in_rule = len(place) > 1 and place[0] == "rules"
    where = f"{path}, rule {place[1] + 1}" if in_rule else str(path)
    key = "".join(map(str, place[2:3] if in_rule else place[:1]))
    if fault["type"] == "extra_forbidden":
        known = [field.alias or name for name, field in (Rule if in_rule else Recipe).model_fields.items()]
        return PortamentoError(f"{where}: `{key}` is not a key", suggest(key, known), f"Keys: {', '.join(known)}.")
    message = fault["msg"].removeprefix("Value error, ")
    return PortamentoError(
        f"{where}: {f'`{key}`: ' if key else ''}{message}",
        "Quote a pattern that starts with { or *." if isinstance(fault["input"], dict) and key else "Mend the recipe.",
    )
