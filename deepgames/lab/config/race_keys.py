"""The keys of a config's `race` section."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from deepgames.lab.config.sections import Count, Section, listed

Part = Annotated[float, Field(ge=0, le=1)]


class Range(Section):
    """Where to search for one number. It is searched by its logarithm if `low` is above 0."""

    low: float
    high: float
    integers: bool = False
    widen: bool = True

    @model_validator(mode="before")
    @classmethod
    def _pair(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) == 2:
            return {"low": value[0], "high": value[1]}
        if not isinstance(value, dict | Range):
            raise ValueError(f"a range is [low, high], or null to tune nothing, but got {value!r}")
        return value

    @model_validator(mode="after")
    def _rises(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"the ends are reversed. Write [{self.high:g}, {self.low:g}]")
        if self.low == self.high:
            raise ValueError("the ends are equal. To fix a number, set it, and give the range null")
        if self.integers and (self.low % 1 or self.high % 1):
            raise ValueError("with `integers`, both ends must be whole numbers")
        return self


def _by_dotted_key(tree: Any) -> Any:
    """An override such as race.ranges.player.epsilon arrives as nested keys."""
    if not isinstance(tree, dict):
        return tree
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value and not set(value) & set(Range.model_fields):
            flat |= {f"{key}.{below}": item for below, item in _by_dotted_key(value).items()}
        else:
            flat[str(key)] = value
    return flat


Ranges = Annotated[dict[str, Range | None], BeforeValidator(_by_dotted_key)]


class Rival(Section):
    player: str | dict[str, Any] | None = None  # by default, the player with the rival's name
    within: str | dict[str, Any] | None = None
    ranges: Ranges = {}


class Schedule(Section):
    warmup: Part = 0.05
    decay: Part = 0.5

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.warmup + self.decay > 1:
            raise ValueError("warmup and decay are shares of the rounds, whose sum is at most 1")
        return self


class RaceConfig(Section):
    against: Annotated[list[str], BeforeValidator(listed)] = []
    trials: Annotated[int, Field(ge=1, le=10_000)] = 10
    seeds: Annotated[int, Field(ge=1, le=1000)] = 5
    ranges: Ranges = {}
    rivals: dict[str, Rival] = {}
    schedule: Schedule | None = Schedule()
    lengths: list[Annotated[float, Field(gt=0, le=100)]] = [0.25, 0.35, 0.5, 0.7, 0.85]
    together: Count | None = None
