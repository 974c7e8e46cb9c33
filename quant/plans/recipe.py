"""A recipe: what the user wants, for any model."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from analyzer import Facts, QuantplanError
from analyzer.errors import suggest
from analyzer.passes.facts import ROLES

from ..files import PathLike
from .document import Document, read_document
from .edits import TransformRecord
from .specs import Action, ActivationSpec, AnySpec, Kind, Schema, TargetName, WeightSpec

MAX_BYTES = 2**20
MAX_EXTENDS = 16


def _known_role(role: str) -> str:
    if role not in ROLES:
        raise ValueError(f"unknown role.{suggest(role, ROLES)}")
    return role


def _valid_pattern(pattern: str) -> str:
    if pattern.startswith("re:"):
        try:
            re.compile(pattern[3:])
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}. Fix it, or drop `re:` for a glob") from None
    return pattern


Role = Annotated[str, AfterValidator(_known_role)]
_OR_NONE = BeforeValidator(lambda value: None if value in ("skip", "none") else value)
Inputs = Annotated[ActivationSpec | None, _OR_NONE]


class Rule(Schema):
    """Applies to the layers that meet all of its conditions. Giving settings means "quantize"."""

    match: Annotated[str, AfterValidator(_valid_pattern)] | None = None
    role: Role | None = None
    kind: Kind | None = None
    tower: str | None = None
    after: str | None = None  # the op that makes the layer's input
    action: Action = "quantize"
    weights: WeightSpec | None = None
    activations: Inputs = None
    _place: str = PrivateAttr("recipe")

    @model_validator(mode="after")
    def _is_complete(self) -> "Rule":
        if not self.conditions:
            raise ValueError("a rule needs `match`, `role`, `kind`, `tower` or `after`")
        if not self.model_fields_set & {"action", "weights", "activations"}:
            raise ValueError("a rule needs `action`, `weights` or `activations`")
        return self

    @property
    def conditions(self) -> dict[str, str]:
        return self.model_dump(include={"match", "role", "kind", "tower", "after"}, exclude_none=True)

    @property
    def place(self) -> str:
        return self._place

    def matches(self, name: str) -> bool:
        if self.match is None or self.match == name:
            return True
        if self.match.startswith("re:"):
            return re.fullmatch(self.match[3:], name) is not None
        return fnmatchcase(name, self.match)

    def selects(self, name: str, facts: Facts) -> bool:
        return (
            self.role in (None, *facts.roles[name])
            and self.kind in (None, facts.layers[name].kind)
            and self.tower in (None, facts.towers.get(name))
            and (self.after is None or facts.input_ops(name) == {self.after})
            and self.matches(name)
        )

    def __str__(self) -> str:
        return ", ".join(value if key == "match" else f"{key} {value}" for key, value in self.conditions.items())


class Matmuls(Schema):
    """Settings for products of two activations. One that is left out stays in float."""

    scores: Inputs = None
    context: Inputs = None
    other: Inputs = None


class Recipe(Schema):
    extends: str | None = None
    target: TargetName = "any"
    transforms: list[TransformRecord] = []
    weights: WeightSpec = WeightSpec()
    activations: Inputs = ActivationSpec()
    matmuls: Matmuls = Matmuls()
    kv_cache: Annotated[Literal["fp8"] | None, _OR_NONE] = None
    skip: Annotated[list[Role], BeforeValidator(lambda value: value or [])] = []
    rules: Annotated[list[Rule], BeforeValidator(lambda value: value or [])] = []
    only_if_faster: bool = False  # what the target would run faster in float stays in float
    # Of a tuned plan beside the target's own preset of its size. Real files are up to 0.04 slower than kernels tell.
    max_slowdown: Annotated[float, Field(ge=0)] = 0.06
    _name: str = PrivateAttr("")  # set once it is loaded

    @property
    def name(self) -> str:
        return self._name


RecipeLike = Recipe | PathLike | Mapping[str, Any]


def built_in_recipes() -> dict[str, Path]:
    # A wheel has configs/ inside the package; a checkout has it at the top.
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_recipe(recipe: RecipeLike = "int8") -> Recipe:
    """A built-in recipe by name, a YAML file, or a mapping with the same keys. All extend `int8` by default."""
    if isinstance(recipe, Recipe):
        return recipe if recipe.name else load_recipe(recipe.model_dump(exclude_unset=True))
    if isinstance(recipe, Mapping):
        return _resolve(Document("recipe", dict(recipe)), Path(), "custom", MAX_EXTENDS)
    return _load(str(recipe), Path(), MAX_EXTENDS)


def recipe_files(name: str) -> list[Path]:
    """The user's files that a recipe is read from: its own, and those that it extends."""
    files: list[Path] = []
    path = Path(name)
    while name not in built_in_recipes() and path.is_file() and len(files) <= MAX_EXTENDS:
        files.append(path)
        name = str(read_document(path, MAX_BYTES).data.get("extends") or "int8")
        path = path.parent / name
    return files


def _load(name: str, folder: Path, steps_left: int) -> Recipe:
    built_in = built_in_recipes()
    path = built_in.get(name, folder / name)
    if not path.exists():
        raise QuantplanError(f"No recipe {name!r}. Give a YAML file, or one of: {', '.join(built_in)}.")
    document = read_document(path, MAX_BYTES)
    if path == built_in["int8"]:
        return _validated(document, name)
    return _resolve(document, path.parent, Path(name).name, steps_left)


def _validated(document: Document, name: str) -> Recipe:
    if "format" in document.data and "layers" in document.data:
        raise QuantplanError(f"{document.name} is a plan. Give a recipe here.")
    recipe = document.validate(Recipe)
    recipe._name = name
    for index, rule in enumerate(recipe.rules):
        rule._place = document.place(("rules", index))
    return recipe


def _resolve(document: Document, folder: Path, name: str, steps_left: int) -> Recipe:
    own = _validated(document, name)
    if not steps_left:
        raise QuantplanError(f"{document.name}: `extends` goes in a circle, or over {MAX_EXTENDS} steps. Break it.")
    base = _load(own.extends or "int8", folder, steps_left - 1)
    merged = {key: getattr(own if key in own.model_fields_set else base, key) for key in Recipe.model_fields}
    # Rules win over `skip`, but inherited ones must not undo what this recipe asks for.
    skips = [Rule(role=role, action="skip") for role in own.skip] if base.rules else []
    merged["rules"] = base.rules + skips + own.rules
    merged["matmuls"] = base.matmuls.model_copy(
        update={key: getattr(own.matmuls, key) for key in own.matmuls.model_fields_set}
    )
    for key in ("weights", "activations"):
        if merged[key] and getattr(base, key):
            merged[key] = combined(getattr(base, key), merged[key], document.place((key,)))
    return own.model_copy(update=merged)


def combined(base: AnySpec, change: AnySpec, place: str) -> AnySpec:
    """`base` with what `change` spells out. They may clash, as 4 bits do with an inherited fp8."""
    given = base.model_dump(exclude_unset=True) | change.model_dump(exclude_unset=True)
    return Document(place, given).validate(type(base))
