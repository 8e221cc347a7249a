"""OpenAI's request and reply shapes."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import Field, StrictInt

from erne_cluster.api.answer import Delta, ScoredToken
from erne_cluster.api.model import ServedModel
from erne_cluster.api.options import (
    MAX_LOGPROBS,
    Chat,
    Generation,
    Message,
    Options,
    Parameters,
    Prompt,
    Text,
    validate,
)
from erne_cluster.api.service import Call
from erne_cluster.router.faults import Refusal

Json = dict[str, Any]


class StreamOptions(Parameters):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Parameters):
    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def schema_text(self) -> str | None:
        if self.type != "json_schema":
            return '{"type": "object"}' if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal("response_format: type json_schema needs a json_schema", "response_format")
        return json.dumps(self.json_schema.schema_)


def _spelling(model: ServedModel, token: int) -> str:
    return model.token_bytes(token).decode(errors="backslashreplace")


class Body(Options, ABC):
    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]  # whole, and in a stream

    max_completion_tokens: int | None = Field(None, ge=1, lt=2**31)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False

    def _generation(self, **own: Any) -> Generation:
        fields = {name: getattr(self, name) for name in Options.model_fields}
        fields["json_schema"] = self.response_format and self.response_format.schema_text()
        fields["max_tokens"] = self.max_completion_tokens or self.max_tokens
        return validate(Generation, fields | own)

    @abstractmethod
    def translate(self) -> tuple[list[Prompt], Generation]: ...

    @abstractmethod
    def content(self, delta: Delta, model: ServedModel, first: bool) -> Json: ...

    def choice(self, delta: Delta, model: ServedModel, first: bool) -> Json:
        choice = {
            "index": delta.index,
            **self.content(delta, model, first),
            "finish_reason": delta.finish_reason,
        }
        if self.return_token_ids:
            choice["token_ids"] = delta.tokens
        if self.prompt_logprobs is not None and delta.prompt_logprobs:  # in vLLM's form
            choice["prompt_logprobs"] = [
                scored.logprob
                and {
                    str(token): {"logprob": value, "decoded_token": _spelling(model, token)}
                    for token, value in [
                        (scored.token, scored.logprob.value),
                        *scored.logprob.top[: self.prompt_logprobs],
                    ]
                }
                for scored in delta.prompt_logprobs
            ]
        return choice


class CompletionBody(Body):
    id_prefix = "cmpl"
    objects = "text_completion", "text_completion"

    prompt: Text | list[StrictInt] | list[Text] | list[list[StrictInt]]
    max_tokens: int | None = Field(16, ge=0, lt=2**31)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)

    def translate(self) -> tuple[list[Prompt], Generation]:
        prompt: Any = self.prompt
        prompts = [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
        wanted = [n for n in (self.prompt_logprobs, self.logprobs if self.echo else None) if n is not None]
        return prompts, self._generation(logprobs=self.logprobs, prompt_logprobs=max(wanted, default=None))

    def content(self, delta: Delta, model: ServedModel, first: bool) -> Json:
        if self.logprobs is None:
            return {"text": delta.text, "logprobs": None}
        tokens = (delta.prompt_logprobs if self.echo else []) + delta.logprobs
        alternatives = [
            t.logprob
            and {
                _spelling(model, token): value
                for token, value in [*t.logprob.top[: self.logprobs], (t.token, t.logprob.value)]
            }
            for t in tokens
        ]
        logprobs = {
            "tokens": [_spelling(model, scored.token) for scored in tokens],
            "token_logprobs": [scored.logprob and scored.logprob.value for scored in tokens],
            "top_logprobs": alternatives,
            "text_offset": [scored.offset for scored in tokens],
        }
        return {"text": delta.text, "logprobs": logprobs}


class ChatBody(Body, Chat):
    id_prefix = "chatcmpl"
    objects = "chat.completion", "chat.completion.chunk"

    echo: Literal[False] = False
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)

    def translate(self) -> tuple[list[Prompt], Generation]:
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs: true", "top_logprobs")
        return [Chat(messages=self.messages)], self._generation(
            logprobs=self.top_logprobs if self.logprobs else None
        )

    def content(self, delta: Delta, model: ServedModel, first: bool) -> Json:
        def entry(token: int, value: float) -> Json:
            return {
                "token": _spelling(model, token),
                "logprob": value,
                "bytes": list(model.token_bytes(token)),
            }

        def with_alternatives(scored: ScoredToken) -> Json:
            assert scored.logprob
            return entry(scored.token, scored.logprob.value) | {
                "top_logprobs": [entry(*top) for top in scored.logprob.top]
            }

        return {
            "delta" if self.stream else "message": ({"role": "assistant"} if first else {})
            | {"content": delta.text},
            "logprobs": {"content": list(map(with_alternatives, delta.logprobs))} if self.logprobs else None,
        }


class TokenizeBody(Parameters):
    model: str | None = None
    prompt: Text | None = None
    messages: list[Message] | None = None
    add_special_tokens: bool = True
    add_generation_prompt: bool = True

    def translate(self) -> Prompt:
        if (self.prompt is None) == (self.messages is None):
            raise Refusal("give either prompt or messages", "prompt")
        return validate(Chat, {"messages": self.messages}) if self.prompt is None else self.prompt


class DetokenizeBody(Parameters):
    model: str | None = None
    tokens: list[StrictInt]


class Reply:
    """The JSON for one call: whole, or chunk by chunk."""

    def __init__(self, body: Body, call: Call, model: ServedModel) -> None:
        self._body, self._call, self._model = body, call, model
        self._begun: set[int] = set()
        self._header = {
            "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
            "object": body.objects[body.stream],
            "created": int(time.time()),
            "model": model.name,
        }

    def _usage(self) -> Json:
        usage: Json = dict(self._call.usage)
        usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
        usage["prompt_tokens_details"] = {"cached_tokens": usage.pop("cached_tokens")}
        return usage

    def _with(self, deltas: list[Delta]) -> Json:
        choices = [self._body.choice(delta, self._model, delta.index not in self._begun) for delta in deltas]
        self._begun.update(delta.index for delta in deltas)
        return self._header | {"choices": choices}

    def whole(self, deltas: list[Delta]) -> Json:
        return self._with(deltas) | {"usage": self._usage(), "speculation": self._call.speculation}

    def chunks(self, deltas: list[Delta], last: bool) -> list[Json]:
        """One choice a chunk. A chunk without any is sent only to a client that asked for usage."""
        options, chunks = self._body.stream_options, [self._with([delta]) for delta in deltas]
        if options.continuous_usage_stats:
            chunks = [chunk | {"usage": self._usage()} for chunk in chunks]
        if last and options.include_usage:
            chunks.append(self._with([]) | {"usage": self._usage()})
        if last:
            chunks[-1]["speculation"] = self._call.speculation
        return chunks


def error_body(refusal: Refusal) -> Json:
    message = str(refusal).encode(errors="replace").decode()
    return {
        "error": {
            "message": message,
            "type": refusal.kind,
            "param": refusal.param,
            "code": refusal.http_status,
        }
    }
