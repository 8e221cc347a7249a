"""Real clients against one real server: SmolLM2 in float32, with a remote drafter and an API key."""

import asyncio
import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import jsonschema
import openai
import pytest

from erne_proto import AsyncClient
from erne_workers.heads import DEFAULT_MODEL as MODEL
from tests.support.adapters import greedy_of, peft_model
from tests.support.oracle import assert_same_text, chat_prompt, greedy, logits_of, tokenizer
from tests.support.server import KEY

SKY = "Why is the sky blue?"
CHAT = [{"role": "user", "content": SKY}]
COUNTING = "one, two, three, four, five, six,"


@pytest.fixture(scope="module")
def server(shared_server):
    return shared_server


@pytest.fixture(scope="module")
def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)


@pytest.fixture(scope="module")
def expected():
    return greedy(chat_prompt(SKY), 24)


def complete(server, **body):
    return server.http.post("/v1/completions", json={"prompt": COUNTING, "temperature": 0} | body)


def events(response):
    *chunks, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert done == "[DONE]"
    return list(map(json.loads, chunks))


def grpc_error(call, *args, **options):
    """The code and the message with which a client's method fails."""
    with pytest.raises(grpc.RpcError) as caught:
        result = call(*args, **options)
        if isinstance(result, Iterator):
            list(result)
    assert "Traceback" not in caught.value.details() and "\n" not in caught.value.details()
    return caught.value.code().name, caught.value.details()


def test_grpc_gives_transformers_tokens_at_every_setting(server, expected):
    def ask(speculation):
        return server.client.generate(CHAT, max_tokens=24, temperature=0, speculation=speculation)

    settings = ["off", "chain:3", "tree:16", "[[0],[1],[0,0]]", "auto"]
    with ThreadPoolExecutor() as threads:
        responses = dict(zip(settings, threads.map(ask, settings)))
    for response in [*responses.values(), ask("tree:16")]:
        assert_same_text(response.choices[0].token_ids, expected, chat_prompt(SKY))
        assert response.choices[0].text == tokenizer().decode(response.choices[0].token_ids)
        assert response.usage.completion_tokens == 24
        assert 1 + response.speculation.steps + response.speculation.accepted == 24
    assert responses["off"].speculation.drafted == 0
    assert all(responses[setting].speculation.accepted >= 5 for setting in settings[1:4])
    assert response.usage.cached_tokens == 32


def test_the_sdk_streams_what_it_gets_whole(sdk, expected):
    request = {"model": MODEL, "messages": CHAT, "max_completion_tokens": 24, "temperature": 0}
    whole = sdk.chat.completions.create(**request)
    assert whole.choices[0].message.content == tokenizer().decode(expected)
    assert whole.choices[0].finish_reason == "length"
    assert whole.usage.prompt_tokens == len(chat_prompt(SKY))
    *chunks, last = sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant" and len(chunks) > 2
    first_token = tokenizer().decode(expected[:1])
    assert chunks[0].choices[0].delta.content == first_token  # it waited for no other
    assert last.choices == [] and last.usage.completion_tokens == 24 and last.speculation["steps"] > 0


def test_an_adapter_gives_pefts_tokens_beside_the_base_model(server, sdk, expected, shared_adapter):
    assert [(card.id, card.root) for card in sdk.models.list()] == [(MODEL, MODEL), ("tuned", shared_adapter)]
    adapted = greedy_of(peft_model(MODEL, shared_adapter), chat_prompt(SKY), 24)
    assert adapted != expected

    def ask(model):
        options = {"max_tokens": 24, "temperature": 0, "extra_body": {"speculation": "tree:16"}}
        return sdk.chat.completions.create(model=model, messages=CHAT, **options)

    with ThreadPoolExecutor() as threads:
        base, tuned = threads.map(ask, [MODEL, "tuned"])
    assert base.choices[0].message.content == tokenizer().decode(expected)
    assert tuned.choices[0].message.content == tokenizer().decode(adapted)
    assert tuned.model == "tuned" and tuned.speculation["accepted"] >= 5
    assert tuned.usage.prompt_tokens_details.cached_tokens == 0  # although the base model has the prompt

    over_grpc = server.client.generate(CHAT, model="tuned", max_tokens=24, temperature=0)
    assert over_grpc.choices[0].token_ids == adapted and over_grpc.usage.cached_tokens == 32


def test_what_load_tools_send(server):
    parts = [{"role": "system", "content": ""}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    body = {
        "messages": parts,
        "max_tokens": 9,
        "max_completion_tokens": 9,
        "stop": None,
        "logprobs": None,
        "tools": [],
        "user": "x",
        "stream": True,
        "ignore_eos": True,
    }
    chunks = events(server.http.post("/v1/chat/completions", json=body))
    assert all(len(chunk["choices"]) == 1 and "usage" not in chunk for chunk in chunks)
    assert "speculation" in chunks[-1]
    body["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    counts = [
        chunk["usage"]["completion_tokens"]
        for chunk in events(server.http.post("/v1/chat/completions", json=body))
    ]
    assert counts == sorted(counts) and counts[-1] == 9


def test_one_seed_gives_one_text_at_every_setting_over_both_apis(server, sdk):
    options = {
        "max_tokens": 20,
        "temperature": 0.9,
        "top_p": 0.9,
        "seed": 5,
        "n": 2,
        "presence_penalty": 0.3,
        "frequency_penalty": 0.2,
        "logit_bias": {260: -2},
    }
    extra = {"min_p": 0.01, "top_k": 40, "repetition_penalty": 1.1}
    plain = server.client.generate(CHAT, speculation="off", **options, **extra)
    texts = [choice.text for choice in plain.choices]
    tree = sdk.chat.completions.create(
        model=MODEL, messages=CHAT, **options, extra_body=extra | {"speculation": "tree:16"}
    )
    assert [choice.message.content for choice in tree.choices] == texts and tree.speculation["accepted"] > 5
    assert texts[0] != texts[1]
    unseeded = [server.client.generate(CHAT, max_tokens=8, temperature=2).choices[0].text for _ in range(2)]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    "options",
    [
        {"stop": "ine, t"},
        {"stop": ["eight,", "zzz"], "max_tokens": 4},
        {"stop": "nine", "include_stop_str_in_output": True},
        {"stop_token_ids": [28], "min_tokens": 3},
        {"stop": ",", "min_tokens": 4},
        {"max_tokens": 5},
    ],
    ids=str,
)
def test_an_end_inside_an_accepted_run_equals_plains(server, options):
    body = {"max_tokens": 20, "logprobs": 1, "return_token_ids": True} | options
    plain, tree = (complete(server, **body, speculation=setting).json() for setting in ("off", "tree:32"))
    (first,) = plain["choices"]
    (second,) = tree["choices"]
    values = [choice.pop("logprobs")["token_logprobs"] for choice in (first, second)]
    assert first == second and values[0] == pytest.approx(values[1], abs=1e-3)
    assert plain["usage"]["completion_tokens"] == tree["usage"]["completion_tokens"] == len(values[1])
    assert first["finish_reason"] == ("length" if options == {"max_tokens": 5} else "stop")
    assert tree["speculation"]["accepted"] > 0
    streamed = events(complete(server, **body, speculation="tree:32", stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in streamed) == first["text"]


def test_stop_strings_cut_where_they_should(server):
    assert complete(server, stop="ine, t").json()["choices"][0]["text"] == " seven, eight, n"
    assert complete(server, stop=",", min_tokens=4).json()["choices"][0]["text"] == " seven, eight, nine"


def test_eos_ends_a_completion_unless_ignored(server):
    hello = [{"role": "user", "content": "Hi"}]
    (choice,) = server.client.generate(hello, temperature=0, max_tokens=40).choices
    assert (choice.finish_reason, choice.token_ids[-1]) == ("stop", 2) and "<|im_end|>" not in choice.text
    count = len(choice.token_ids) + 3
    past_eos = server.client.generate(hello, temperature=0, max_tokens=count, ignore_eos=True)
    assert past_eos.usage.completion_tokens == count


def test_split_characters_stream_whole(server):
    prompt = "🦅🦅🦅🦅🦅🦅🦅🦅"
    pieces = [
        r.choices[0]
        for r in server.client.stream(prompt, max_tokens=10, temperature=0, speculation="chain:3")
    ]
    text = "".join(piece.text for piece in pieces)
    tokens = [token for piece in pieces for token in piece.token_ids]
    assert text == tokenizer().decode(tokens)
    assert text.startswith("🦅🦅")


def test_echo_with_logprobs_equals_transformers(server, sdk):
    prompts = [tokenizer().encode(text) for text in (COUNTING, "Paris is the capital of")]
    reply = sdk.completions.create(
        model=MODEL,
        prompt=prompts,
        max_tokens=4,
        echo=True,
        logprobs=2,
        temperature=0,
        extra_body={"speculation": "tree:8"},
    )
    for prompt, choice in zip(prompts, reply.choices, strict=True):
        text = prompt + greedy(prompt, 4)
        exact = logits_of(text[:-1]).log_softmax(-1)
        found = choice.logprobs
        assert choice.text == tokenizer().decode(text) == "".join(found.tokens)
        assert found.token_logprobs[0] is None
        assert found.token_logprobs[1:] == pytest.approx(
            exact[range(len(exact)), text[1:]].tolist(), abs=1e-3
        )
        assert [max(top.values()) for top in found.top_logprobs[1:]] == pytest.approx(
            exact.amax(-1).tolist(), abs=1e-3
        )
        assert found.text_offset == [len("".join(found.tokens[:n])) for n in range(len(text))]
    scored = server.client.generate(prompts, max_tokens=0, echo=True, prompt_logprobs=0)
    assert (scored.choices[0].text, scored.usage.completion_tokens) == (COUNTING, 0)
    assert [entry.logprob for entry in scored.choices[1].prompt_logprobs[1:]] == pytest.approx(
        found.token_logprobs[1:-4], abs=1e-3
    )


def test_chat_logprobs(sdk, expected):
    (choice,) = sdk.chat.completions.create(
        model=MODEL, messages=CHAT, max_tokens=8, temperature=0, logprobs=True, top_logprobs=3
    ).choices
    entries = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == choice.message.content
    assert all(
        len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in entries
    )


def test_thirty_concurrent_requests_follow_a_schema_with_drafts_accepted(server, sdk):
    schema = {
        "type": "object",
        "properties": {
            "answer": {
                "enum": ["The sky is blue because of the way the light is scattered.", "I do not know."]
            },
            "sure": {"type": "boolean"},
        },
        "required": ["answer", "sure"],
        "additionalProperties": False,
    }

    async def ask_all():
        async with AsyncClient(server.address, api_key=KEY) as client:
            options = {"json_schema": schema, "speculation": "chain:2", "max_tokens": 300}
            return await asyncio.gather(*(client.generate(CHAT, seed=n, **options) for n in range(30)))

    responses = asyncio.run(ask_all())
    for response in responses:
        jsonschema.validate(json.loads(response.choices[0].text), schema)
        assert response.choices[0].finish_reason == "stop"
    assert sum(response.speculation.accepted for response in responses) > 30
    form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    plain = sdk.chat.completions.create(
        model=MODEL, messages=CHAT, seed=0, response_format=form, extra_body={"speculation": "off"}
    )
    assert plain.choices[0].message.content == responses[0].choices[0].text
    anything = sdk.chat.completions.create(
        model=MODEL, messages=CHAT, max_tokens=4, response_format={"type": "json_object"}
    )
    assert anything.choices[0].message.content.startswith("{")


def test_a_long_prompt_is_primed_through_the_object_store_and_ends_at_the_limit(server):
    prompt = (tokenizer().encode(" The quick brown fox jumps over the lazy dog.") * 300)[:2030]
    fallbacks = server.metric("erne_drafter_fallbacks_total")
    response = server.client.generate(prompt, max_tokens=100, temperature=0, speculation="tree:16")
    assert (response.usage.completion_tokens, response.choices[0].finish_reason) == (18, "length")
    assert response.choices[0].token_ids == prompt[:18] and response.speculation.accepted > 0
    assert server.metric("erne_drafter_fallbacks_total") == fallbacks


def test_tokenize_and_detokenize(server):
    reply = server.http.post("/tokenize", json={"messages": CHAT}).json()
    assert reply["tokens"] == chat_prompt(SKY) == server.client.tokenize(CHAT)
    tokens = server.client.tokenize("naïve 🦅")
    assert (
        server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
        == "naïve 🦅"
        == server.client.detokenize(tokens)
    )
    assert server.client.model_info().max_model_len == reply["max_model_len"] == 2048


@pytest.mark.parametrize(
    ("body", "status", "named"),
    [
        ({"model": "gpt-4"}, 404, "gpt-4"),
        ({"prompt": "word " * 3000}, 400, "max_model_len is 2048"),
        ({"prompt": "x" * 1_000_000}, 400, "1000000 characters"),
        ({"prompt": "x" * 9_000_000}, 413, "8388608 bytes"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [49152]}, 400, "49151"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temprature": 1}, 400, "did you mean 'temperature'"),
        ({"tools": [{"type": "function"}]}, 400, "tools"),
        ({"best_of": 3}, 400, "best_of"),
        ({"n": 257}, 400, "256"),
        ({"n": 41}, 400, "at most 40"),
        ({"stop": ["x"] * 65}, 400, "stop"),
        ({"speculation": "tree:65"}, 400, "speculation"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"metadata": json.loads("[" * 70 + "]" * 70)}, 400, "nested deeper"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "nothing"}}}},
            400,
            "json_schema",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "x" * 300_000}}}},
            400,
            "262144 bytes",
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_http_errors_name_their_cause(server, body, status, named):
    response = complete(server, **body, stream=True)
    message = response.json()["error"]["message"]
    assert response.status_code == status and named in message and "\n" not in message


def test_messages_over_4_mib_pass_both_ways(server):
    (word,) = tokenizer().encode(" responsibilities")
    text = " responsibilities" * 300_000
    assert server.client.detokenize([word] * 300_000) == text
    assert server.http.post("/detokenize", json={"tokens": [word] * 300_000}).json()["prompt"] == text
    reply = server.client.generate([40_000] * 2_000_000, truncate_prompt_tokens=3, max_tokens=1)
    assert reply.usage.prompt_tokens == 3
    assert grpc_error(server.client.generate, "x" * 9_000_000) == (
        "INVALID_ARGUMENT",
        "the request is larger than the limit of 8388608 bytes",
    )


def test_grpc_errors_have_the_right_codes(server):
    for call in (server.client.generate, server.client.stream):
        assert grpc_error(call, "x", top_p=2) == (
            "INVALID_ARGUMENT",
            "top_p: Input should be less than or equal to 1",
        )
        assert grpc_error(call, "x", model="gpt-4")[0] == "NOT_FOUND"
        assert grpc_error(call, [5] * 2048)[0] == "INVALID_ARGUMENT"
