"""How a setting is declared. One field makes a flag, a keyword of `study`, its help and its row in the manual."""

import reprlib
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from probing_jax.errors import InputError
from probing_jax.settings.kinds import SWITCH, Kind


class Flag(NamedTuple):
    """What a field declares.

    Attributes:
        default: None leaves the matter to the model or the probe.
        key: whether `--help` lists it, and not only `--helpfull`.
        local: whether it says only where and how a run is carried out, and so may change when the run resumes.
        bounds: the least and the greatest value of a whole number.
    """

    name: str
    kind: Kind
    help: str
    default: object = None
    key: bool = False
    local: bool = False
    bounds: tuple[int, int] | None = None

    @property
    def usage(self) -> str:
        return f"--[no]{self.name}" if self.kind is SWITCH else f"--{self.name}={self.kind.usage}"

    def checked(self, value: object) -> Any:
        """A value from Python or from the parser, in its one form."""
        name = self.name
        try:
            value = self.kind.take(value)
        except (TypeError, ValueError):
            shown = reprlib.repr(value)
            if self.kind.wanted.startswith("one of"):
                raise InputError(f"Unknown {name} {shown}. Set {name} (--{name}) to {self.kind.wanted}.") from None
            raise InputError(f"{name} must be {self.kind.wanted}, not {shown}.") from None
        if self.bounds and isinstance(value, int) and not self.bounds[0] <= value <= self.bounds[1]:
            least, most = self.bounds
            raise InputError(f"{name} (--{name}) must be a whole number from {least} to {most:,}, not {value}.")
        return value


def flag(kind: Kind, help: str, default: object = None, **options: Any) -> Any:
    """A field of a `Settings` class. `options` are the further attributes of `Flag`."""
    return field(default=default, metadata={"flag": Flag("", kind, help, default, **options)})


@dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """The settings of one stage. `title` heads their flags in `--helpfull` and in the manual."""

    title: ClassVar[str]

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        return {each.name: each.metadata["flag"]._replace(name=each.name) for each in fields(cls) if each.metadata}

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these settings that are neither None nor an empty list."""
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if not isinstance(value, tuple | None) or value}
