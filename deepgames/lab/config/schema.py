"""The keys of a config, and their types."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from deepgames.units.layout import Role

NO_DATA = "none"  # as `data.name`, which is the default for teams


def listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


Count = Annotated[int, Field(ge=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")]
Names = Annotated[list[Name], BeforeValidator(listed)]
Columns = Annotated[list[str | int], BeforeValidator(listed)]


class Keys(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class DataConfig(Keys):
    model_config = ConfigDict(extra="allow")  # for the arguments of a user's source
    name: str | None = None
    path: str | None = None
    validation: Share | None = None
    test: Share | None = None
    task: Literal["classification", "regression", "autoencoding", "sequence"] | None = None
    format: (
        Literal["csv", "xlsx", "parquet", "libsvm", "npz", "npy", "idx", "cifar10", "text"] | None
    ) = None
    target: str | int | None = None
    categorical: Columns | None = None
    numeric: Columns | None = None
    ignore: Columns | None = None
    missing: Annotated[list[str | int | float], BeforeValidator(listed)] | None = None
    literal: Annotated[list[str], BeforeValidator(listed)] | None = None
    sheet: str | None = None
    separator: str | None = None
    quotes: bool | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | None = None
    skip: Annotated[int, Field(ge=0)] | None = None
    encoding: str | None = None
    scale: bool | None = None
    split_seed: Seed | None = 0  # None, which `train.shuffle=false` sets, keeps the data in order
    named_splits: bool | None = None
    pool: Count | None = None
    examples: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    drift: list[Annotated[int, Field(ge=1, lt=2**31)]] | None = None
    bits: Annotated[int, Field(ge=1, le=20)] | None = None
    context: Count | None = None
    tokens: Literal["bytes", "characters", "ids"] | None = None
    vocabulary: Annotated[int, Field(ge=2, lt=2**31)] | None = None
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
    evaluated: Count | None = None
    sparse: bool | None = None

    @property
    def is_own_source(self) -> bool:
        return "." in (self.name or "")

    @property
    def in_order(self) -> bool:
        return self.split_seed is None

    def with_defaults(self, **defaults: object) -> Self:
        """A copy with these values for the keys that are not set."""
        return self.model_copy(update={k: v for k, v in defaults.items() if dict(self)[k] is None})

    @model_validator(mode="after")
    def _digits_by_default(self) -> Self:
        if self.name is None and "path" not in self.model_fields_set:
            self.name = "digits"
        return self

    @model_validator(mode="after")
    def _only_a_source_has_other_keys(self) -> Self:
        if self.model_extra and not self.is_own_source:
            faults: Any = [
                {"type": "extra_forbidden", "loc": (key,), "input": value}
                for key, value in self.model_extra.items()
            ]
            raise ValidationError.from_exception_data("DataConfig", faults)
        return self


Part = Annotated[float, Field(ge=0, le=1)]


class Range(Keys):
    """Where to search for one number. It is searched by its logarithm if `low` is above 0."""

    low: float
    high: float
    integers: bool = False
    widen: bool = True

    @model_validator(mode="before")
    @classmethod
    def _pair(cls, value: object) -> object:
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


class Rival(Keys):
    player: str | dict[str, Any] | None = None  # by default, the player with the rival's name
    within: str | dict[str, Any] | None = None
    ranges: Ranges = {}


class Schedule(Keys):
    warmup: Part = 0.05
    decay: Part = 0.5

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.warmup + self.decay > 1:
            raise ValueError("warmup and decay are shares of the rounds, whose sum is at most 1")
        return self


class RaceConfig(Keys):
    against: Annotated[list[str], BeforeValidator(listed)] = []
    trials: Annotated[int, Field(ge=1, le=10_000)] = 12
    seeds: Annotated[int, Field(ge=1, le=1000)] = 5
    ranges: Ranges = {}
    rivals: dict[str, Rival] = {}
    schedule: Schedule | None = Schedule()
    lengths: list[Annotated[float, Field(gt=0, le=100)]] = [0.25, 0.35, 0.5, 0.7, 0.85]
    together: Count | None = None


class Call(Keys):
    """A function by name, with its arguments beside the name."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: object) -> object:
        return {"name": value} if isinstance(value, str) else value

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class PlayerCall(Call):
    whole: bool = False
    clip: Annotated[float, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _untuned_unless_it_has_a_rate(self) -> Self:
        """The length is written out, since a run whose steps depend on it cannot be extended."""
        if self.name == "nprop_optimiser" and self.arguments.get("learning_rate") is None:
            self.__pydantic_extra__ = {"rounds": "rounds"} | self.arguments
        return self


class PenaltyConfig(Keys):
    l1: Annotated[float, Field(ge=0)] = 0.0
    l2: Annotated[float, Field(ge=0)] = 0.0


class LayerConfig(Keys):
    name: Name | None = None
    dense: Count | Literal["outputs"] | None = None
    conv: Count | Literal["outputs"] | None = None
    kernel: Count | list[Count] | None = None
    stride: Count | list[Count] | None = None
    padding: Literal["valid", "same"] | Annotated[int, Field(ge=0)] | None = None
    sum: Names | None = None
    concat: Names | None = None
    source: Names | None = Field(None, alias="from")
    plus: Name | None = None
    gates: list[str | dict[str, Any]] = []
    output: bool = False
    bias: bool = True
    init: Literal["lecun", "he", "glorot", "zeros"] = "lecun"
    init_scale: Annotated[float, Field(gt=0)] = 1.0
    init_bias: float = 0.0
    protagonist: Literal["unit", "layer"] = "unit"
    player: PlayerCall | None = None
    within: Call | None = None
    penalty: PenaltyConfig | None = None

    @property
    def kind(self) -> str:
        kinds = [kind for kind in ("dense", "conv", "sum", "concat") if getattr(self, kind)]
        return " and ".join(kinds) or "gates"

    @property
    def has_units(self) -> bool:
        return self.kind in ("dense", "conv")

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        if " and " in self.kind or (self.kind == "gates" and not self.gates):
            raise ValueError("a layer is one of dense, conv, sum and concat, or has only gates")
        if self.conv and self.kernel is None:
            raise ValueError("a conv layer needs a kernel, such as kernel: 3")
        unfit = [] if self.conv else ["kernel", "stride", "padding"]
        if not self.has_units:
            unfit += [
                "bias",
                "init",
                "init_scale",
                "init_bias",
                "protagonist",
                "player",
                "within",
                "penalty",
            ]
        for key in unfit + (["source"] if self.sum or self.concat else []):
            if getattr(self, key) != (field := type(self).model_fields[key]).default:
                raise ValueError(f"{field.alias or key} does not apply to a {self.kind} layer")
        return self


class LayerRules(Keys):
    """What differs for one layer of a `model`, or for one kind of layer."""

    role: Role | None = None
    player: PlayerCall | None = None
    within: Call | None = None
    penalty: PenaltyConfig | None = None


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class TrainConfig(Keys):
    epochs: Count = 5
    rounds: Count | None = None
    batch_size: Count = 1
    accumulate: Count = 1
    shuffle: bool = True
    log_every: Count | None = None
    patience: Count | None = None
    keep_best: bool = False
    keep_last: Count = 1
    start_from: Annotated[str, Field(min_length=1), BeforeValidator(_path_as_text)] | None = None
    start_afresh: Annotated[list[str], BeforeValidator(listed)] | None = None
    in_turn: bool = False
    steps: dict[str, Count] | None = None
    minimise: str | None = None
    maximise: str | None = None
    average: bool = False
    checkpoint_seconds: Annotated[float, Field(ge=0)] = 60.0
    shard: Literal["batch", "units", "all", "members"] | None = None
    precision: Literal["float32", "tensorfloat32", "bfloat16"] | None = None
    quick_compile: bool = False
    tensorboard: bool = False

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.minimise and self.maximise:
            raise ValueError("train.minimise and train.maximise are both set; set one to null")
        if self.batch_size % self.accumulate:
            raise ValueError(
                f"train.accumulate is {self.accumulate}, which does not divide train.batch_size, "
                f"{self.batch_size}. The batch size is a whole round's, so make it a multiple"
            )
        if self.start_afresh and self.start_from is None:
            raise ValueError("train.start_afresh goes with train.start_from; set that, or unset it")
        return self


Units = Literal["all", "layer"] | Count | list[Annotated[int, Field(ge=0)]]


class CertifyConfig(Keys):
    nash: Units | dict[str, Units] | None = None
    hindsight: Units | dict[str, Units] | None = None
    replay: bool = True
    sample_rounds: Annotated[int, Field(ge=16)] | Literal["all"] | None = None
    budget_mb: Annotated[float, Field(gt=0)] = 1000.0
    linear_maps: Literal["all"] | Annotated[list[str], BeforeValidator(listed)] | None = None
    maps: list[str] = []
    monitors: Count = 4
    policies: list[str] = []
    windows: Annotated[int, Field(ge=1, le=200)] = 10
    switches: Annotated[int, Field(ge=0)] = 2
    at_round: Count | None = None
    iterations: Count | None = None
    tolerance: Annotated[float, Field(gt=0)] = 0.01


class Config(Keys):
    seed: Seed = 0
    data: DataConfig = DataConfig(name="digits")
    network: Annotated[list[LayerConfig], Field(min_length=1)] | None = None
    model: Call | None = None
    teams: Call | None = None
    train_kwargs: dict[str, Any] | None = None
    eval_kwargs: dict[str, Any] | None = None
    sown_losses: list[str] | dict[str, float] | None = None
    layers: dict[str, LayerRules] | None = None
    error: str | None = None
    metrics: dict[Name, str] | None = None
    player: PlayerCall
    within: Call | None = None
    penalty: PenaltyConfig | None = None
    train: TrainConfig = TrainConfig()
    certify: CertifyConfig = CertifyConfig()
    race: RaceConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _teams_need_no_data(cls, tree: Any) -> Any:
        if not isinstance(tree, dict) or not tree.get("teams"):
            return tree
        data = tree.get("data") or {}
        is_unnamed = isinstance(data, dict) and not data.keys() & {"name", "path"}
        return tree | {"data": data | {"name": NO_DATA}} if is_unnamed else tree

    @model_validator(mode="after")
    def _keys_suit_teams(self) -> Self:
        if self.teams is None and self.train.steps:
            raise ValueError("train.steps goes with `teams`")
        for key in ("error", "metrics", "sown_losses", "train_kwargs", "eval_kwargs"):
            if self.teams and getattr(self, key):
                raise ValueError(f"{key} does not go with `teams`, whose function gives all that")
        return self

    @model_validator(mode="after")
    def _has_one_model(self) -> Self:
        if sum(part is not None for part in (self.network, self.model, self.teams)) != 1:
            raise ValueError(
                "a config needs `network` or `model` or `teams`, and only one; set others to null"
            )
        if self.layers and self.network:
            raise ValueError("`layers` goes with `model`; in a `network`, each layer has its keys")
        if taken := {"loss", "error"} & set(self.metrics or ()):
            raise ValueError(f"metrics: the name {min(taken)} is taken")
        return self

    @model_validator(mode="after")
    def _streams_are_split_in_order(self) -> Self:
        if self.train.shuffle and self.data.in_order:
            raise ValueError("data.split_seed: give a seed, or set train.shuffle=false")
        if not self.train.shuffle:
            if self.data.split_seed:
                raise ValueError(
                    "data.split_seed: with train.shuffle=false the last examples are held out, "
                    "and none is drawn at random. Remove the key"
                )
            self.data = self.data.model_copy(update={"split_seed": None})
        return self

    @property
    def layers_in_yaml(self) -> list[LayerConfig]:
        return self.network or []

    def as_dict(self) -> dict[str, Any]:
        return _without_unset(self)


def _without_unset(value: Any) -> Any:
    """Plain data. A None is left out only where it is the default, so the result reads back."""
    if isinstance(value, list):
        return [_without_unset(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_unset(item) for key, item in value.items()}
    if not isinstance(value, Keys):
        return value
    fields = type(value).model_fields
    return {
        (fields[key].alias or key) if key in fields else key: _without_unset(item)
        for key, item in value
        if item is not None or key not in fields or fields[key].default is not None
    }
