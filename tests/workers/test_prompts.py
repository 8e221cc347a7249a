import json

import pytest

from erne_workers.errors import ConfigError
from erne_workers.prompts import read_prompts, user_says

TEXTS = ["Café?", "One\u2028line"]
FORMS = {
    "plain.txt": lambda text: text,
    "turns.jsonl": lambda text: {"turns": [text, "And then?"]},
    "openai.jsonl": lambda text: {
        "messages": [*user_says([{"type": "text", "text": text}]), {"role": "assistant", "content": "Yes."}]
    },
    "sharegpt.txt": lambda text: {
        "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Yes."}]
    },
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("encoding", "between"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n \r\n\r\n"), ("utf-8", "\r")],
)
def test_every_form_reads_alike(tmp_path, name, encoding, between):
    records = map(FORMS[name], TEXTS)
    lines = [
        record if isinstance(record, str) else json.dumps(record, ensure_ascii=False) for record in records
    ]
    (tmp_path / name).write_bytes((between.join(lines) + between).encode(encoding))
    assert read_prompts(tmp_path / name) == [user_says(text) for text in TEXTS]


@pytest.mark.parametrize(
    "line", [b'{"turns": [', b'{"question": "?"}', b'{"turns": [5]}', b'{"messages": []}', b"[1]", b"caf\xe9"]
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, line):
    (tmp_path / "prompts.jsonl").write_bytes(b'{"turns": ["a"]}\r\n\r\n' + line)
    with pytest.raises(ConfigError, match="line 3: "):
        read_prompts(tmp_path / "prompts.jsonl")
