"""The one request type that both APIs map onto, and the limits on what a request may hold."""

import json
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError, field_validator, model_validator

from erne_cluster.router.faults import Refusal
from erne_cluster.settings import SpeculationSetting
from erne_cluster.validation import Strict, explain, suggest

MAX_BODY_BYTES = 8 << 20
MAX_NESTING = 64
MAX_ANSWERS = 256  # prompts times n
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_TOKEN_LIST = 4096  # logit_bias, stop_token_ids
MAX_LOGPROBS = 20
MAX_SCHEMA_BYTES = 256 << 10
MAX_MESSAGES = 4096

# Parameters that cannot change the output, whatever their value; and others, at the values where they do not.
_IGNORED = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "parallel_tool_calls",
    "prompt_cache_key",
    "safety_identifier",
}
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "tool_calls": ([],),
    "annotations": ([],),
    "best_of": (1,),
    "suffix": ("",),
    "modalities": (["text"],),
    "use_beam_search": (False,),
    "length_penalty": (1,),
}

TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Model = TypeVar("Model", bound=BaseModel)


def _valid_unicode(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the text holds half of a surrogate pair") from None
    return text


Text = Annotated[str, AfterValidator(_valid_unicode)]


class Parameters(Strict):
    @classmethod
    def refuse_key(cls, key: str, value: Any) -> None:
        if key not in _IGNORED and value not in _NEUTRAL.get(key, ()):
            hint = "" if key in _NEUTRAL else suggest(key[:60], list(cls.model_fields))
            raise ValueError(f"parameter {key[:60]!r} is not supported{hint}")


class Message(Parameters):
    role: Text
    content: Text = ""
    name: Text | None = None

    @field_validator("role")
    @classmethod
    def _known_role(cls, role: str) -> str:
        if role not in ("system", "developer", "user", "assistant"):
            raise ValueError(f"role {role[:30]!r} is not one of system, developer, user, assistant")
        return "system" if role == "developer" else role

    @field_validator("content", mode="before", json_schema_input_type=str | list[dict[str, str]])
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (
                isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
            ):
                raise ValueError('only parts like {"type": "text", "text": "..."} are supported')
        return "\n".join(part["text"] for part in content)


class Chat(Parameters):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)


Prompt = str | list[int] | Chat


class Options(Parameters):
    """What the two APIs spell alike. None means the model's own default."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=0, lt=2**31)
    min_tokens: int = Field(0, ge=0, lt=2**31)
    n: int = Field(1, ge=1, le=MAX_ANSWERS)
    temperature: float | None = Field(None, ge=0, le=100)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MAX_TOKEN_LIST)
    stop: list[Annotated[Text, Field(max_length=MAX_STOP_LENGTH)]] = Field([], max_length=MAX_STOPS)
    stop_token_ids: list[TokenId] = Field([], max_length=MAX_TOKEN_LIST)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    speculation: SpeculationSetting | None = None

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _stop_as_list(cls, stop: Any) -> Any:
        stops = [stop] if isinstance(stop, str) else stop
        return [one for one in stops if one != ""] if isinstance(stops, list) else stops


class Generation(Options):
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    json_schema: Text | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise ValueError("max_tokens must be at least 1, unless echo or prompt_logprobs is set")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens})")
        if self.json_schema is not None:
            if len(self.json_schema.encode()) > MAX_SCHEMA_BYTES:
                raise ValueError(f"json_schema is larger than the limit of {MAX_SCHEMA_BYTES} bytes")
            if self.ignore_eos:
                raise ValueError(
                    "ignore_eos cannot go with a JSON schema, which decides where the answer ends"
                )
            parse_json(self.json_schema, "json_schema")
        return self


def parse_json(text: str | bytes, what: str) -> dict[str, Any]:
    too_deep = Refusal(f"{what} is nested deeper than the limit of {MAX_NESTING} levels")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(f"{what} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(f"{what} must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return value
    raise too_deep


def validate(model: type[Model], data: Any) -> Model:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        param, message = explain(error)
        raise Refusal(message, param) from None
