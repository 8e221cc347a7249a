"""Reads a file of prompts: JSON Lines in OpenAI, ShareGPT or `turns` form, or plain lines."""

import codecs
import json
from pathlib import Path
from typing import Any

from erne_workers.errors import ConfigError

Chat = list[dict[str, str]]

BUILT_IN_PROMPTS = Path(__file__).with_name("prompts.txt")  # for measuring; never trained on

_ROLES = {"human": "user", "gpt": "assistant", "developer": "system"}
_FORMS = 'expected an object with "messages", "conversations", "turns" or "prompt"'


def user_says(text: str) -> Chat:
    return [{"role": "user", "content": text}]


def _text(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "\n".join(_text(part["text"]) for part in content)
    if not isinstance(content, str):
        raise ValueError(f"a message must be text, not {json.dumps(content)[:40]}")
    return content


def _chat(record: Any) -> Chat:
    """Up to the last user message: the model writes the answer."""
    match record:
        case {"messages": [*messages]} | {"conversations": [*messages]}:
            chat = []
            for message in messages:
                match message:
                    case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
                        chat.append({"role": _ROLES.get(role, role), "content": _text(content)})
                    case _:
                        raise ValueError('a message needs "role" and "content", or "from" and "value"')
        case {"turns": [first, *_]} | {"prompt": first}:
            chat = user_says(_text(first))
        case _:
            raise ValueError(_FORMS)
    while chat and chat[-1]["role"] != "user":
        chat.pop()
    if not chat:
        raise ValueError("it has no user message")
    return chat


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8; save the file as UTF-8") from None


def read_prompts(path: Path) -> list[Chat]:
    # Not splitlines(): a JSON string may hold U+2028.
    lines = _decode(path).replace("\r\n", "\n").replace("\r", "\n").split("\n")
    numbered = [(number, text) for number, line in enumerate(lines, 1) if (text := line.strip("\ufeff \t"))]
    if not numbered:
        raise ConfigError(f"{path} holds no prompts")
    if path.suffix.lower() not in (".jsonl", ".json", ".ndjson") and not numbered[0][1].startswith('{"'):
        return [user_says(line) for _, line in numbered]
    chats = []
    for number, line in numbered:
        try:
            chats.append(_chat(json.loads(line)))
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}, line {number}: not a JSON object on one line ({error.msg})") from None
        except ValueError as error:
            raise ConfigError(f"{path}, line {number}: {error}") from None
    return chats
