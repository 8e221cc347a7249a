"""XML-style arguments: their types come from the tool's schema, and a grammar can enforce it."""

import json
from datetime import date
from typing import Literal

import jsonschema
import pydantic
import pytest
from llguidance.hf import from_tokenizer

from erne_cluster.text.conversation import MAX_TOOLS, Chat
from erne_cluster.text.detokenizer import Vocabulary
from erne_cluster.text.formats import TOOL_FORMATS, ReplyLayout
from erne_cluster.text.grammars import GrammarWriter
from erne_cluster.text.schemas import FORMATS
from erne_cluster.text.xml_grammar import STRING_FORMATS
from erne_workers.sampling.constraints import compile_grammar, matcher_error
from tests.support.oracle import tokenizer
from tests.support.stage import written_calls
from tests.support.tool_calls import ASKED, OSLO, TOOLS, allows, offer, random_arguments, read, read_every_way

FAMILY = "qwen3-coder"


def tool_taking(schema, **fields):
    parameters = {"type": "object", "properties": {"a": schema}, "required": ["a"]}
    return offer({"name": "f", "parameters": parameters | {"$defs": {"text": {"type": "string"}}}} | fields)


def call_with(text):
    return written_calls(FAMILY, [("f", json.dumps({"a": text}))])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, '  "ø"\n\\n\n', '  "ø"\n\\n\n'),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "integer"}, "7", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '["x"]', ["x"]),
        ({"type": "array"}, '["</parameter></function>"]', ["</parameter></function>"]),
        ({}, '{"b": 1.5}', {"b": 1.5}),
        ({"$ref": "#/properties/a"}, "word", "word"),
    ],
)
def test_a_value_gets_the_type_in_its_schema(stage, schema, text, value):
    ((_, arguments),) = read_every_way(stage(FAMILY), call_with(text), tools=tool_taking(schema)).calls
    assert arguments == json.dumps({"a": value}, ensure_ascii=False)


@pytest.mark.parametrize(
    "inside",
    [
        "<function=weather><parameter=city>Oslo</parameter></function>",
        "<function=weather>\n<parameter=city>\nOslo</parameter>\n</function>\n",
        "<function=weather>\n<parameter=city>\nOslo\n</function>\n",
        "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n",
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
    ],
)
def test_untidy_calls_are_read(stage, inside):
    said = f"Looking.\n\n<tool_call>\n{inside}</tool_call>"
    assert read_every_way(stage(FAMILY), said, tools=TOOLS) == ("", "Looking.", [OSLO], "tool_calls")


def test_a_string_streams_and_a_cut_call_leaks_no_markup(stage):
    model = stage(FAMILY).says(written_calls(FAMILY, [OSLO]), runs=[3])
    seen = set()
    for cut in range(1, len(model.router.lines) + 1):
        _, text, calls, reason = read(model, tools=TOOLS, max_tokens=cut)
        assert (text, reason) == ("", "length")
        seen.update(arguments for _, arguments in calls)
    assert all(OSLO[1].startswith(arguments) for arguments in seen)
    assert {'{"city": "Os', OSLO[1]} <= seen


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"type": "string"}, ["", "a\n<b>"], ["a\n</parameter>\n<parameter=b>\nc"]),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["øø", "abc"], ["", "a", "abcd"]),
        ({"enum": ["a.b", 1, None]}, ["a.b", "1", "None"], ["axb", '"a.b"', "2"]),
        ({"type": "integer", "minimum": 5}, ["5", "50"], ["4", "five"]),
        ({"type": "boolean"}, ["True", "false"], ["yes"]),
        ({"type": ["string", "null"], "maxLength": 2}, ["no", "null"], ["nul"]),
        ({"type": ["string", "array"], "items": {"$ref": "#/$defs/text"}}, ["x", '["x"]'], ["[1]"]),
        ({"type": "string", "format": "date"}, ["2024-02-29"], ["2024-04-31", "today"]),
        ({"type": "string", "format": "time"}, ["23:59:00+01:00"], ["24:00:00Z"]),
        ({"type": "string", "format": "date-time"}, ["2024-01-31T10:00:00.5Z"], ["2024-01-31"]),
        ({"type": "string", "format": "duration"}, ["P1DT2H", "P3W"], ["P", "PT"]),
        ({"type": "string", "format": "email"}, ["a.b+c@example.org"], ["a@", "a b@c"]),
        ({"type": "string", "format": "hostname"}, ["a-b.example"], ["-a"]),
        ({"type": "string", "format": "ipv4"}, ["192.0.2.1"], ["192.0.2.256"]),
        ({"type": "string", "format": "ipv6"}, ["::1", "2001:db8::8a2e:370"], ["1::2::3"]),
        ({"type": "string", "format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
        ({"type": "string", "format": "uri"}, ["https://example.org/a?b=%20#c"], ["no scheme"]),
    ],
)
def test_a_strict_tool_binds_each_value(stage, schema, right, wrong):
    tools = tool_taking(schema, strict=True)
    assert [text for text in right + wrong if allows(stage(FAMILY), call_with(text), tools=tools)] == right


def test_a_strict_tool_gets_no_argument_that_the_grammar_took_for_text(stage):
    text = "x</parameter>\n<parameter=b>\ny"
    tools = tool_taking({"type": "string"}, strict=True)
    assert read_every_way(stage(FAMILY), call_with(text), tools=tools).calls == [
        ("f", json.dumps({"a": text}))
    ]


@pytest.mark.parametrize("family", [FAMILY, "llama3"])
def test_many_tools_and_long_strings_fit_the_lexer_with_a_real_vocabulary(family):
    byte_tokenizer = from_tokenizer(tokenizer())
    writer = GrammarWriter(byte_tokenizer, Vocabulary(tokenizer(), byte_tokenizer))
    properties = {"path": {"type": "string", "minLength": 1, "maxLength": 4000}, "body": {"type": "string"}}
    names = tuple(f"tool_{number}" for number in range(MAX_TOOLS))
    tools = offer(
        *({"name": name, "parameters": {"properties": properties}, "strict": True} for name in names)
    )
    layout = ReplyLayout(tool_format=TOOL_FORMATS[family], tool_names=names)
    matcher = compile_grammar(byte_tokenizer, writer.whole(None, Chat(messages=[ASKED], tools=tools), layout))

    arguments = json.dumps({"path": "/a path/to <a> file " * 3, "body": "def f():\n  return 1\n"})
    for token in tokenizer().encode(
        'With {"name": "Ada"}:\n' + written_calls(family, [("tool_7", arguments)])
    ):
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher_error(matcher)
    assert matcher.is_accepting()


def test_every_known_format_is_enforced():
    assert set(STRING_FORMATS) == set(FORMATS)


class Step(pydantic.BaseModel, extra="forbid"):
    done: bool
    then: "Step | None" = None


class Plan(pydantic.BaseModel):
    title: str = pydantic.Field(max_length=3)
    size: Literal["small", "large"] | None
    count: int = pydantic.Field(ge=1, le=9)
    day: date | None = None
    first: Step | None
    flags: list[bool] = pydantic.Field(max_length=2)


def test_whatever_the_grammar_allows_satisfies_the_schema(stage):
    schema = Plan.model_json_schema()
    kinds_of_first = set()
    for arguments in random_arguments(stage(FAMILY), schema, count=12):
        jsonschema.validate(arguments, schema)
        kinds_of_first.add(type(arguments["first"]))
    assert kinds_of_first == {dict, type(None)}


def test_what_relates_arguments_is_refused_for_a_strict_tool(stage):
    parameters = {"properties": {"a": {}, "b": {}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]}
    response = stage(FAMILY).chat(tools=offer({"name": "f", "parameters": parameters, "strict": True}))
    assert response.status_code == 400 and "tools: f: anyOf at the top" in response.text


def test_references_that_expand_without_measure_are_refused(stage):
    properties = {f"p{number}": {"$ref": "#/$defs/a"} for number in range(100)}
    parameters = {"$defs": {"a": {"enum": [1] * 1000}}, "properties": properties}
    response = stage(FAMILY).chat(tools=offer({"name": "f", "parameters": parameters}))
    assert response.status_code == 400 and "tools: f: its references expand past" in response.text
