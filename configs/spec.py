"""What is known about one setting: its flags, the values that it accepts, and how a value is checked."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from tokenglass.configs.errors import InputError

Group = Literal["Model", "Runtime", "Offload", "Sampling", "Prompt", "Recording", "Interface"]
# Checks a text that has a syntax, and gives it as it is to be kept. It raises ValueError to say what it expected.
Form = Callable[[str], str]

_WORDS_FOR_UNSET = ("", "auto", "random", "none")  # of a number that may be left out


@dataclass(frozen=True, kw_only=True)
class Bounds:
    """The range of a number. The lower bound is either `minimum`, which is allowed, or `above`, which is not."""

    minimum: float | None = None
    above: float | None = None
    maximum: float

    def __str__(self) -> str:
        if self.above is not None:
            return f"above {self.above:.10g}, up to {self.maximum:.10g}"
        return f"from {self.minimum:.10g} to {self.maximum:.10g}"


def setting(
    *, default: Any, group: Group, flags: str, help: str, bounds: Bounds | None = None, form: Form | None = None
) -> Any:
    """Declare a field of `Settings`.

    `flags` are separated by spaces, and messages use the first. A later flag of a true-or-false setting may be a pair,
    such as "-kvo/-nkvo", whose second half turns it off.
    """
    metadata = {"group": group, "flags": tuple(flags.split()), "help": help, "bounds": bounds, "form": form}
    return dataclasses.field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Spec:
    """The declaration of one setting."""

    name: str
    type: Any
    default: Any
    group: Group
    flags: tuple[str, ...]
    help: str
    bounds: Bounds | None  # every number has them
    form: Form | None

    @property
    def repeatable(self) -> bool:
        """Whether the setting holds several texts, so that its flag may be given several times."""
        return bool(self.type == tuple[str, ...])

    @property
    def choices(self) -> tuple[str, ...]:
        """The words that the setting takes, if it takes nothing else."""
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @property
    def switches(self) -> dict[str, bool]:
        """The flags of a true-or-false setting, each with the value that it sets."""
        if self.type is not bool:
            return {}
        main_flag, *other_flags = self.flags
        switches = {main_flag: True, "--no-" + main_flag.removeprefix("--"): False}
        for flag in other_flags:
            turns_on, _, turns_off = flag.partition("/")
            switches[turns_on] = True
            if turns_off:
                switches[turns_off] = False
        return switches

    def as_flag(self, value: Any) -> str:
        """What to type to get this value."""
        if self.switches:
            return next(flag for flag, flag_value in self.switches.items() if flag_value == value)
        return " ".join(f"{self.flags[0]} {item}" for item in _items(value))

    @property
    def accepts(self) -> str:
        """The valid values, in words."""
        if self.choices:
            return "one of " + ", ".join(self.choices)
        if self.type is bool:
            return "true or false"
        if self.repeatable:
            return "one or more non-empty texts"
        if not self.bounds:
            return "text"
        number = "a number" if self.type in (float, float | None) else "a whole number"
        words = ", auto or all" if self.name == "gpu_layers" else ""
        return f"{number} {self.bounds}{words}"

    def check(self, given: Any) -> Any:
        """A value in the setting's type, as it is to be kept. Raises InputError if the setting does not accept it."""
        if given is self.default:
            return given
        if self.form and given == "":
            return self.default

        value = self._normalised(given)
        try:
            value = self._validated(value)
        except ValueError:
            raise InputError(f"{self.name} ({self.flags[0]}) must be {self.accepts}, not {given!r:.80}") from None
        if not self.form or not value:
            return value

        try:
            if self.repeatable:
                return tuple(self.form(text) for text in value)
            return self.form(value)
        except ValueError as error:
            raise InputError(f"{self.name} ({self.flags[0]}) {error}") from None

    def _normalised(self, value: Any) -> Any:
        """Replace the other ways to write a value by the one that the setting's type takes."""
        if self.form and self._is_table(value):
            value = json.dumps(value, default=str)
        if self.repeatable and isinstance(value, str):
            return (value,)
        if "on" in self.choices and isinstance(value, bool):
            return "on" if value else "off"
        if self.default is None and self.bounds and value in _WORDS_FOR_UNSET:
            return None
        return value

    def _is_table(self, value: Any) -> bool:
        """Whether a settings file has written as a table or an array what a flag takes as JSON text."""
        if isinstance(value, list):
            return not self.repeatable
        return isinstance(value, dict)

    def _validated(self, value: Any) -> Any:
        """A value converted to the setting's type. Raises ValueError if it cannot be, or is out of bounds."""
        if self.bounds and isinstance(value, bool):
            raise ValueError("a bool is not a number")
        # A plain text needs no conversion, so `-m MODEL` opens the chat without importing pydantic.
        is_plain_text = type(value) is str and self.type == str | None
        if not is_plain_text:
            value = _type_adapter(self).validate_python(value)
        for item in _items(value):
            str(item).encode()  # refuses lone surrogates, which is how bytes that are not UTF-8 arrive in argv
        if self.repeatable and "" in value:
            raise ValueError("one of the texts is empty")
        return value


def _items(value: Any) -> tuple[Any, ...]:
    """The texts of a repeatable setting, or any other setting's one value."""
    return value if isinstance(value, tuple) else (value,)


@cache
def _type_adapter(spec: Spec) -> Any:
    """The pydantic validator of a setting's type and bounds."""
    from pydantic import Field, TypeAdapter

    if not spec.bounds:
        return TypeAdapter(spec.type)
    # In a union such as `int | None`, the number comes first and the bounds apply to it alone.
    number_type, *other_types = get_args(spec.type) or (spec.type,)
    limits = Field(ge=spec.bounds.minimum, gt=spec.bounds.above, le=spec.bounds.maximum)
    whole_type: Any = Annotated[number_type, limits]
    for other_type in other_types:
        whole_type |= other_type
    return TypeAdapter(whole_type)
