"""Gemma 4's reasoning and its calls, whose arguments have a syntax of their own."""

import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from erne_cluster.text.formats import TOOL_FORMATS
from tests.cluster.text.test_chat_templates import CONVERSATIONS, check_nothing_is_dropped, result, said
from tests.cluster.text.test_xml_arguments import Plan
from tests.support.properties import seeded
from tests.support.tool_calls import (
    ASKED,
    NOW,
    OSLO,
    STRICT,
    TOOLS,
    allows,
    offer,
    past_call,
    random_arguments,
    read,
    read_every_way,
    streamed,
    whole,
)

THOUGHT = "<|channel>thought\nHm.\n<channel|>"
THINKING = {"reasoning_effort": "high"}


def call(name, arguments):
    """`'` stands for the token around strings."""
    return f"<|tool_call>call:{name}{arguments}<tool_call|>".replace("'", '<|"|>')


CALL = call("weather", "{city:'Oslo'}")


@pytest.fixture
def model(stage):
    return stage("gemma4")


def test_the_format_is_read_from_the_template(model):
    assert model.service.model.template.tool_format is TOOL_FORMATS["gemma4"]


@pytest.mark.parametrize("conversation", CONVERSATIONS)
def test_every_message_reaches_the_model(model, conversation):
    check_nothing_is_dropped(model, CONVERSATIONS[conversation])


def test_text_comes_before_the_result_and_may_mention_a_marker(model):
    messages = [
        ASKED,
        said("assistant", "m1 <|channel> m2"),
        ASKED,
        said("assistant", "m3", "a"),
        result("a"),
    ]
    whole(model.says("Yes.").chat(messages=messages, tools=TOOLS))
    assert model.prompt.index("m2") < model.prompt.index("m3") < model.prompt.index("result-a")


def test_reasoning_text_and_calls_are_read(model):
    completion = f"{THOUGHT}Looking.{CALL}{call('time', '{}')}"
    expected = ("Hm.", "Looking.", [OSLO, NOW], "tool_calls")
    assert read_every_way(model, completion, tools=TOOLS, **THINKING) == expected
    assert read_every_way(model, completion, tools=[*STRICT, TOOLS[1]], **THINKING) == expected


def test_a_budget_ends_the_reasoning(model):
    assert allows(model, f"{THOUGHT}Yes.", thinking_token_budget=5, **THINKING)
    assert not allows(model, f"{THOUGHT}Yes.", thinking_token_budget=4, **THINKING)


@pytest.mark.parametrize(
    "written, arguments",
    [
        ("{ a : 1.5 , b : None , c:[ ] }", {"a": 1.5, "b": None, "c": []}),
        ('{"a":"x, y}",\'b\':plain words}', {"a": "x, y}", "b": "plain words"}),
        ("{a:'\"\\n\n}:,'}", {"a": '"\\n\n}:,'}),
    ],
)
def test_looser_spellings_are_read(model, written, arguments):
    ((_, found),) = read_every_way(model, call("weather", written), tools=TOOLS).calls
    assert json.loads(found) == arguments


texts = st.text('{}[]:,"\\ \né🦅a1', max_size=6)
keys = st.text("abé_1", min_size=1, max_size=3)
scalars = texts | st.none() | st.booleans() | st.integers() | st.just(-1.5e-7)
values = st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=6)


@seeded
@given(st.dictionaries(keys, values, max_size=3), st.lists(st.integers(1, 30), min_size=1, max_size=3))
def test_whatever_the_template_writes_is_read_back(stage, arguments, runs):
    model = stage("gemma4")
    called = {"role": "assistant", "tool_calls": [past_call("a", "weather", json.dumps(arguments))]}
    model.says("").chat(messages=[ASKED, called, result("a")], tools=TOOLS)
    written = model.prompt[model.prompt.index("<|tool_call>") :].partition("<end>")[0]
    ((_, found),) = streamed(model.says(written, runs=runs), tools=TOOLS, parallel_tool_calls=False).calls
    assert json.loads(found) == arguments


def test_a_cut_call_ends_with_length_and_leaks_no_markup(model):
    model.says(THOUGHT, CALL, runs=[3])
    for cut in range(1, len(model.router.lines)):
        reasoning, text, calls, reason = read(model, tools=TOOLS, max_tokens=cut, **THINKING)
        assert (text, reason) == ("", "length") and "Hm.\n".startswith(reasoning)
        assert all(OSLO[1].startswith(arguments) for _, arguments in calls)


def test_a_required_call_follows_its_schema(model):
    required = {"tools": TOOLS, "tool_choice": "required"}
    assert allows(model, CALL, **required)
    for completion in ("No.", call("weather", "{}"), call("weather", "{city:1}"), call("time", "{a:1}")):
        assert not allows(model, completion, **required)


@pytest.mark.parametrize(
    "schema",
    [
        Plan.model_json_schema(),
        {
            "properties": {
                "b": {"type": "array", "items": {"enum": ["x", 2, {"k": ""}]}, "minItems": 2, "maxItems": 3},
                "a": {"type": "string", "pattern": "^[a-c]+$", "minLength": 2, "maxLength": 3},
                "c": {"allOf": [{"type": "number", "minimum": 2}, {"type": "integer", "maximum": 3}]},
            },
            "required": ["b"],
        },
    ],
)
def test_whatever_the_grammar_allows_satisfies_the_schema(model, schema):
    key_sets = set()
    for arguments in random_arguments(model, schema, count=12):
        jsonschema.validate(arguments, schema)
        key_sets.add(frozenset(arguments))
    assert len(key_sets) > 1


@pytest.mark.parametrize(
    "parameters, problem",
    [
        ({"properties": {"a": {"prefixItems": [{}]}}}, "prefixItems cannot be enforced"),
        ({"properties": {"a:b": {}}}, "cannot be written in Gemma's syntax"),
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused_for_a_strict_tool(model, parameters, problem):
    response = model.chat(tools=offer({"name": "f", "parameters": parameters, "strict": True}))
    assert response.status_code == 400 and "tools: f: " in response.text and problem in response.text
