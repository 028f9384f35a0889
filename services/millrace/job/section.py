"""What every section of a job file has in common."""

from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from millrace.vocabulary import MAX_GROUP_SIZE, MAX_TOKENS

Name = Annotated[str, Field(min_length=1, max_length=200)]
Location = Annotated[str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$")]
Count = Annotated[int, Field(ge=1, le=10**9)]
GroupSize = Annotated[int, Field(ge=1, le=MAX_GROUP_SIZE)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


def one_or_more(kind: Any) -> BeforeValidator:
    """For a list that may be written as its only item."""
    return BeforeValidator(lambda v: v if isinstance(v, list) else [v], list[kind] | kind)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )
    shorthand: ClassVar[str | None] = None  # the setting that a bare string stands for

    @classmethod
    def __get_pydantic_json_schema__(cls, core: Any, handler: GetJsonSchemaHandler) -> Any:
        schema = handler(core)
        if cls.shorthand and "anyOf" not in (own := handler.resolve_ref_schema(schema)):
            spelt = dict(own)
            own.clear()
            own["anyOf"] = [{"type": "string", "description": f"Its {cls.shorthand}."}, spelt]
        return schema

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, given: Any) -> Any:
        return {cls.shorthand: given} if cls.shorthand and isinstance(given, str) else given

    @field_validator("*", mode="before")
    @classmethod
    def _not_a_switch(cls, given: Any, info: ValidationInfo) -> Any:
        if (
            isinstance(given, bool)
            and cls.model_fields[info.field_name or ""].annotation is not bool
        ):
            raise PydanticCustomError("switch", "Input should be a value")
        return given

    def refuse_unless(self, read: bool, key: str, needs: str) -> None:
        if not read and getattr(self, key) != type(self).model_fields[key].default:
            raise ValueError(f"{key}: has no effect without {needs}")
