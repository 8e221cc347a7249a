"""Tools to offer a stage, and ways to read what it makes of a completion."""

import json
from typing import NamedTuple

import numpy as np
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from erne_cluster.api.openai import ChatBody
from erne_cluster.service.request_log import LogEntry
from erne_cluster.service.service import ActiveRequest
from erne_cluster.text.parameters import validate
from tests.support.stage import sse


def offer(*functions):
    return [{"type": "function", "function": function} for function in functions]


CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
TOOLS = offer(WEATHER, {"name": "time"})
STRICT = offer(WEATHER | {"strict": True})
ASKED = {"role": "user", "content": "Weather?"}
OSLO = ("weather", '{"city": "Oslo"}')
NOW = ("time", "{}")


class Summary(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]  # names with arguments
    finish_reason: str


def summary(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or []]
    calls = [(function["name"], function["arguments"]) for function in functions]
    return Summary(message.get("reasoning") or "", message["content"] or "", calls, choice["finish_reason"])


def whole(response):
    assert response.status_code == 200, response.text
    return summary(response.json()["choices"][0])


def streamed(stage, **fields):
    """The stream, with a chunk for each accepted run, as OpenAI's SDK puts it together."""
    body = validate(ChatBody, {"messages": [ASKED], "stream": True} | fields)
    request = ActiveRequest(stage.service, LogEntry(None), *body.translate(), False)
    reply = body.reply(request, stage.service.model)
    (completion,) = request.completions
    state = ChatCompletionStreamState()
    for event in stage.router.events(completion.request):
        if not completion.finish_reason:
            completion.on_event(event)
            for chunk in sse(reply.events([completion.take()], bool(completion.finish_reason))):
                state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return summary(state.current_completion_snapshot.choices[0].model_dump())


def read(stage, **fields):
    """The whole response, which the stream must equal."""
    found = whole(stage.chat(**fields))
    assert streamed(stage, **fields) == found
    return found


def read_every_way(stage, said, **fields):
    """What `said` is read as, which must not depend on the sizes of the runs that it comes in."""
    expected = whole(stage.says(said, runs=[255]).chat(**fields))
    for size in (1, 2, 3, 7):
        assert streamed(stage.says(said, runs=[size]), **fields) == expected
    return expected


def allows(stage, said, **fields):
    """Whether the request's grammar lets the model say this."""
    response = stage.says(said).chat(**fields)
    assert response.status_code == 200 or "is forbidden" in response.text, response.text
    return response.status_code == 200


def random_arguments(stage, schema, count):
    """The arguments of so many calls of a strict tool, each token drawn from all that its grammar allows."""
    body = {"tools": offer({"name": "f", "parameters": schema, "strict": True})}
    body["tool_choice"] = {"type": "function", "function": {"name": "f"}}
    stage.says("").chat(**body)
    (request,) = stage.router.requests
    random = np.random.default_rng(0)
    for _ in range(count):
        grammar = stage.router.constraint_factory.start(request)
        tokens = []
        while tokens[-1:] != [stage.tokenizer.eos_token_id]:
            tokens.append(int(random.choice(np.flatnonzero(~grammar.forbidden()))))
            grammar.advance(tokens[-1])
            assert grammar.error is None
        ((_, arguments),) = read(stage.says(tokens[:-1]), **body).calls
        yield json.loads(arguments)


def past_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
