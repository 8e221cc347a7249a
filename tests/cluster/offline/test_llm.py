"""`erne.LLM` on the tiny model, whose tokens are ASCII characters."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

from erne import LLM, SamplingParams, StructuredOutputsParams, TokensPrompt
from erne_cluster.service.options import CompletionOptions
from erne_workers.verifier.engine import Engine
from tests.support.engines import ROOT
from tests.support.offline import TINY_SETTINGS, largest_logprob_gap, reference_model
from tests.support.stage import write_model
from tests.support.waiting import until

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
HI = [{"role": "user", "content": "Hi"}]


def tokens(outputs):
    return [completion.token_ids for output in outputs for completion in output.outputs]


def test_greedy_tokens_are_transformers(llm, talking_model):
    (output,) = llm.generate("Hello", GREEDY)
    prompt = torch.tensor([output.prompt_token_ids])
    expected = reference_model(talking_model).generate(
        prompt, do_sample=False, max_new_tokens=12, eos_token_id=None, pad_token_id=0
    )
    assert output.prompt == "Hello"
    assert output.prompt_token_ids == list(b"Hello")
    assert tokens([output]) == [expected[0, 5:].tolist()]
    (completion,) = output.outputs
    assert (completion.finish_reason, completion.stop_reason, completion.logprobs) == ("length", None, None)


def test_logprobs_are_transformers(llm, talking_model):
    params = SamplingParams(n=2, seed=1, logprobs=3, prompt_logprobs=2, ignore_eos=True, speculation="tree:8")
    (output,) = llm.generate("Hello there", params)
    assert largest_logprob_gap(output, reference_model(talking_model)) < 1e-3
    assert output.speculation["drafted"] > 0
    assert output.prompt_logprobs[0] is None
    for completion in output.outputs:
        chosen = [entries[token] for entries, token in zip(completion.logprobs, completion.token_ids)]
        assert completion.cumulative_logprob == pytest.approx(sum(entry.logprob for entry in chosen))
        ranked = sorted(completion.logprobs[0].values(), key=lambda entry: -entry.logprob)
        assert [entry.rank for entry in ranked[:3]] == [1, 2, 3]


def test_more_prompts_than_rows_keep_their_order_and_their_own_options(llm):
    prompts = [f"Prompt {number}" for number in range(40)]
    params = [SamplingParams(seed=n, max_tokens=1 + n % 7, ignore_eos=True) for n in range(40)]
    together = llm.generate(prompts, params)
    assert [output.prompt for output in together] == prompts
    for number in (0, 13, 39):
        assert tokens(llm.generate(prompts[number], params[number])) == tokens([together[number]])


def test_every_form_of_a_prompt(llm):
    ids = list(b"Hello")
    forms = [ids, {"prompt": "Hello"}, TokensPrompt(prompt_token_ids=ids), np.array(ids), torch.tensor(ids)]
    expected = tokens(llm.generate("Hello", GREEDY))
    for form in forms:
        assert tokens(llm.generate(form, GREEDY)) == expected
    assert tokens(llm.generate(iter(forms), GREEDY)) == expected * len(forms)
    assert tokens(llm.generate(np.array([ids, ids]), GREEDY)) == expected * 2
    assert llm.generate([], GREEDY) == []


def test_a_chat_is_its_template_and_then_a_completion(llm):
    first, second = llm.chat([HI, HI], GREEDY)
    assert first.prompt == "<s>Hi</s><s>"
    assert tokens([first]) == tokens([second]) == tokens(llm.chat(HI, GREEDY))
    assert tokens([first]) == tokens(llm.generate(first.prompt_token_ids, GREEDY))


def test_stop_reasons_and_no_limit(llm):
    letters = {"allowed_token_ids": list(b"abc"), "seed": 0}
    (free,) = llm.generate("Hi", SamplingParams(max_tokens=None, min_tokens=20, **letters))[0].outputs
    assert len(free.token_ids) == 256 - len("Hi")
    (by_string,) = llm.generate("Hi", SamplingParams(max_tokens=99, stop="c", **letters))[0].outputs
    assert (by_string.text, by_string.stop_reason) == (free.text.partition("c")[0], "c")
    (by_id,) = llm.generate("Hi", SamplingParams(max_tokens=99, stop_token_ids=[ord("c")], **letters))[
        0
    ].outputs
    assert (by_id.finish_reason, by_id.stop_reason) == ("stop", ord("c"))


def test_schemas_and_tools(tmp_path):
    from tests.support.checkpoints import random_model

    folder = write_model(tmp_path, "qwen")
    random_model(folder, vocab_size=272, eos_token_id=256, num_hidden_layers=1, max_position_embeddings=1024)
    schema = {
        "type": "object",
        "properties": {"unit": {"enum": ["C", "F"]}},
        "required": ["unit"],
        "additionalProperties": False,
    }
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema, "strict": True}}]
    with LLM(folder, device="cpu", kv_tokens=1024, threads=1, seed=0) as llm:
        as_json = SamplingParams(max_tokens=300, structured_outputs=StructuredOutputsParams(json=schema))
        as_digits = SamplingParams(structured_outputs={"regex": "[0-9]{3}"})
        first, second = llm.generate(["A", "B"], [as_json, as_digits])
        (called,) = llm.chat(
            HI,
            SamplingParams(max_tokens=300),
            tools=tools,
            tool_choice={"type": "function", "function": {"name": "weather"}},
            chat_template_kwargs={"enable_thinking": False},
        )[0].outputs
    assert json.loads(first.outputs[0].text)["unit"] in "CF"
    assert re.fullmatch("[0-9]{3}", second.outputs[0].text)
    (call,) = called.tool_calls
    assert (called.finish_reason, call.name) == ("tool_calls", "weather")
    assert json.loads(call.arguments)["unit"] in "CF"


def test_sampling_params_have_every_option_of_the_http_api_and_vllms_defaults():
    params = SamplingParams()
    assert set(CompletionOptions.model_fields) <= set(params.request_fields())
    assert (params.temperature, params.top_p, params.top_k, params.max_tokens) == (1, 1, 0, 16)
    with pytest.raises(ValueError, match=r"'temprature' is not supported; did you mean 'temperature'"):
        SamplingParams(temprature=0)


def test_the_generation_config_applies_only_without_sampling_params(talking_model):
    greedy_by_default = {"override_generation_config": {"top_k": 1}, "seed": 0}
    with LLM(talking_model, **TINY_SETTINGS, **greedy_by_default) as llm:
        by_default = tokens(llm.generate(["Hi", "Hi"]))
        explicit = tokens(llm.generate(["Hi", "Hi"], SamplingParams()))
    assert by_default[0] == by_default[1]
    assert explicit[0] != explicit[1]


def changed(params, **options):
    params = params.clone()
    for name, value in options.items():
        setattr(params, name, value)
    return params


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        (["Hi", "x" * 300], GREEDY, "prompt 1: .*256"),
        (["Hi", [999]], GREEDY, "prompt 1: .*token ids must be"),
        ([""], GREEDY, "empty"),
        (b"Hi", GREEDY, "bytes"),
        ("\ud800", GREEDY, "surrogate"),
        ({"prompt": "Hi", "multi_modal_data": {}}, GREEDY, "multi_modal_data"),
        (["Hi", "Ho"], [GREEDY], "2 prompts, but 1"),
        ("Hi", {"temperature": 0}, "SamplingParams"),
        ("Hi", changed(GREEDY, top_p=2), "top_p"),
    ],
)
def test_a_bad_request_is_a_value_error_and_spoils_no_later_one(llm, prompts, params, message):
    expected = tokens(llm.generate("Hi", GREEDY))
    with pytest.raises(ValueError, match=message):
        llm.generate(prompts, params)
    assert tokens(llm.generate("Hi", GREEDY)) == expected
    assert not llm._background.service.router.jobs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"port": 8001}, "port is a setting of a server"),
        ({"max_modle_len": 8}, "did you mean 'max_model_len'"),
        ({"tp": 1, "tensor_parallel_size": 1}, "not both"),
        ({"head": "none", "require_fast_path": True}, r"without the C\+\+ kernels"),
    ],
)
def test_a_bad_setting_is_refused(talking_model, settings, message):
    with pytest.raises(ValueError, match=message):
        LLM(talking_model, **settings)


def test_it_works_inside_a_running_event_loop(llm):
    async def as_in_a_notebook():
        return llm.generate("Hi", GREEDY)

    assert tokens(asyncio.run(as_in_a_notebook())) == tokens(llm.generate("Hi", GREEDY))


@pytest.fixture
def terminal():
    """Ctrl-C raises KeyboardInterrupt, even where pytest is a background job, which ignores it."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.usefixtures("terminal")
def test_ctrl_c_cancels_a_call_and_leaves_the_model_usable(llm):
    expected = tokens(llm.generate("Hi", GREEDY))
    router = llm._background.service.router

    def press_ctrl_c():
        until(lambda: len(router.jobs) > 20)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["Hi"] * 5000, SamplingParams(max_tokens=None, ignore_eos=True))
    assert tokens(llm.generate("Hi", GREEDY)) == expected
    assert not router.jobs


def test_a_failed_engine_raises_instead_of_hanging(talking_model, monkeypatch):
    with LLM(talking_model, **TINY_SETTINGS) as llm:
        monkeypatch.setattr(Engine, "add", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(RuntimeError, match="the engine failed with ZeroDivisionError"):
                llm.generate("Hi")
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("Hi")


SCRIPT = """
import sys
import torch
from erne import LLM, SamplingParams

torch.set_num_threads(3)
llm = LLM(model={model!r}, tensor_parallel_size=1, seed=7, **{settings!r})
(output,) = llm.generate(["Hello"], SamplingParams(temperature=0.8, top_p=0.95))
assert torch.get_num_threads() == 3 and "ray" not in sys.modules
print(output.outputs[0].token_ids)
"""


def test_a_script_needs_no_main_guard_and_no_ray_and_its_seed_repeats(tmp_path, talking_model):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT.format(model=str(talking_model), settings=TINY_SETTINGS))
    environment = os.environ | {"ERNE_API_KEY": "is-for-servers"}
    printed = subprocess.check_output([sys.executable, script], cwd=ROOT, env=environment, text=True)
    with LLM(talking_model, seed=7, **TINY_SETTINGS) as llm:
        assert [json.loads(printed)] == tokens(
            llm.generate("Hello", SamplingParams(temperature=0.8, top_p=0.95))
        )
