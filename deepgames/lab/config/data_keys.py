"""The keys of a config's `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from deepgames.lab.config.sections import Columns, Count, Section, Seed, Share, listed


class DataConfig(Section):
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
    split_seed: Seed = 0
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

    def with_defaults(self, **defaults: Any) -> Self:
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
