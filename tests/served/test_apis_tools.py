"""Tools against the shared server: the dashboard, the commands and a fuzzer. The last test ends it."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from erne_cluster.tools.bench.results import read_results
from tests.served.test_apis import COUNTING, SKY, complete
from tests.support.engines import ROOT
from tests.support.oracle import chat_prompt, greedy, tokenizer
from tests.support.server import ADMIN_KEY, ERNE, KEY, erne, survivors


@pytest.fixture(scope="module")
def server(shared_server):
    return shared_server


def test_every_series_of_the_dashboard_exists(server):
    complete(server, speculation="chain:2")
    dashboard = json.loads((ROOT / "cluster" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    used = {name for query in queries for name in re.findall(r"erne_\w+", query)}
    load_tools = {
        f"vllm:spec_decode_num_{name}_total"
        for name in ("drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos")
    }
    exported = set(re.findall(r"^([\w:]+)\{", server.http.get("/metrics").text, re.MULTILINE))
    assert len(used) > 15 and used | load_tools <= exported
    assert (
        server.metric("vllm:spec_decode_num_accepted_tokens_per_pos_total")
        == server.metric("erne_accepted_total")
        > 0
    )


def test_chat_status_and_bench(server, tmp_path):
    expected = greedy(chat_prompt(SKY), 24)
    environment = os.environ | {"ERNE_API_KEY": KEY, "COLUMNS": "200"}
    once = erne("chat", SKY, f"--address={server.address}", "--max-tokens=24", env=environment)
    assert once.stdout.strip() == tokenizer().decode(expected).strip() and "tokens/s" in once.stderr
    turns = erne(
        "chat",
        f"--address={server.address}",
        "--max-tokens=20",
        input="My name is Ada.\nWhat is my name?\n",
        env=environment,
    )
    history = [{"role": "user", "content": "My name is Ada."}]
    first = server.client.generate(history, max_tokens=20, temperature=0).choices[0].text
    history += [{"role": "assistant", "content": first}, {"role": "user", "content": "What is my name?"}]
    second = server.client.generate(history, max_tokens=20, temperature=0).choices[0].text
    assert turns.stdout == f"{first}\n{second}\n" and "Ada" in second
    status = erne("status", f"--url={server.url}", env=environment).stdout
    assert str(server.status()["drafters"][0]["pid"]) in status
    assert "Head: bundled" in status

    flags = (
        "--concurrency=2",
        "--rate=4",
        "--speculation=off,chain:2",
        "--requests=2",
        "--max-tokens=10",
        "--ignore-eos",
    )
    bench = erne(
        "bench",
        f"--url={server.url}",
        *flags,
        f"--json={tmp_path}/b.json",
        f"--plot={tmp_path}/b.png",
        env=environment,
    )
    assert bench.returncode == 0, bench.stderr
    plain, chain, *poisson = read_results(tmp_path / "b.json")
    assert (plain.tokens, plain.accepted_length, plain.step_ms["draft"]) == (20, 1, 0)
    assert poisson[0].rate == 4
    assert chain.accepted_length > 1 and chain.acceptance_by_position[0] > 0 and chain.step_ms["wire"] > 0
    assert "chain:2" in bench.stdout and (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_schemathesis_finds_no_server_error(server, tmp_path):
    hooks = tmp_path / "hooks.py"  # an unbounded answer would only take long
    hooks.write_text(
        "import schemathesis\n@schemathesis.hook\ndef before_call(context, case, kwargs):\n"
        "    if isinstance(case.body, dict) and case.path.endswith(('completions', 'messages')):\n"
        "        case.body.update(max_tokens=2, max_completion_tokens=None)\n"
        "    if isinstance(case.body, dict) and case.path.endswith('responses'):\n"
        "        case.body.update(max_output_tokens=2)\n"
    )
    command = [
        ERNE.removesuffix("erne") + "schemathesis",
        "run",
        f"{server.url}/openapi.json",
        "-H",
        f"Authorization: Bearer {ADMIN_KEY}",  # which reaches every route
    ]
    flags = (
        "--checks=not_a_server_error",
        "--phases=fuzzing",
        "--max-examples=40",
        "--seed=1",
        "--suppress-health-check=all",
        "--request-timeout=120",
    )
    result = subprocess.run(
        [*command, *flags],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        env=os.environ | {"SCHEMATHESIS_HOOKS": str(hooks)},
    )
    assert result.returncode == 0 and "Tested: 19" in result.stdout, result.stdout[-5000:]


def test_the_client_imports_neither_torch_nor_ray():
    code = "import sys, erne_proto; assert not {'torch', 'ray', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ctrl_c_leaves_no_process_and_the_log_no_secret(server):
    """The last test: it ends the server."""
    processes = server.stop(signal.SIGINT)
    assert server.process.wait(60) == 0 and len(processes) > 8 and survivors(processes) == []
    log = server.log.read_text()
    assert not [secret for secret in (KEY, ADMIN_KEY, SKY, COUNTING, "Traceback") if secret in log]
