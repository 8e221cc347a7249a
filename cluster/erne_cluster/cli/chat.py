"""`erne chat`."""

import contextlib
import time
from typing import Any

import grpc
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from erne_proto import Client, GenerateResponse
from erne_workers.errors import ErneError

DRAFTED = "green"


def _styled(response: GenerateResponse, color: bool) -> Text:
    text = Text()
    for choice in response.choices:
        piece = Text(choice.text)
        for span in choice.drafted if color else ():
            piece.stylize(DRAFTED, span.start, span.end)
        text.append_text(piece)
    return text


def _answer(
    client: Client, console: Console, messages: list[dict[str, str]], color: bool, options: dict[str, Any]
) -> str:
    """Finished lines are printed for good; only the last one, and the rate, are redrawn."""
    whole, line, footer, tokens, began = "", Text(), Text(style="dim"), 0, time.perf_counter()
    with (
        Live(console=console, transient=True, auto_refresh=False)
        if console.is_terminal
        else contextlib.nullcontext() as live
    ):
        for response in client.stream(messages, **options):
            piece = _styled(response, color)
            whole += piece.plain
            *finished, line = (line + piece).split(allow_blank=True)
            for done in finished:
                console.print(done, soft_wrap=not live)
            tokens += sum(len(choice.token_ids) for choice in response.choices)
            footer = Text(f"{tokens} tokens, {tokens / (time.perf_counter() - began):.0f} tokens/s", "dim")
            if steps := response.speculation.steps:
                footer.append(f", accepted length {1 + response.speculation.accepted / steps:.2f}")
            if live:
                live.update(Group(line, footer), refresh=True)
    console.print(line, soft_wrap=not console.is_terminal)
    if color and console.is_terminal:
        footer.append_text(Text.assemble("; ", ("drafted", DRAFTED), " text is coloured"))
    Console(stderr=True).print(footer)
    return whole


def _describe(error: grpc.RpcError, address: str) -> str:
    if error.code() == grpc.StatusCode.UNAVAILABLE and "connect" in str(error.details()):
        return f"no server answers at {address}: start one with `erne serve`"
    return f"{error.code().name}: {error.details()}"


def run(
    address: str,
    api_key: str | None,
    prompt: str | None,
    system: str | None,
    color: bool,
    options: dict[str, Any],
) -> None:
    console = Console(highlight=False)
    console.width -= 2  # a space that hangs past a full row would wrap, and spoil the redrawing
    messages = [{"role": "system", "content": system}] if system else []
    with Client(address, api_key=api_key) as client:

        def turn(text: str) -> None:
            asked = {"role": "user", "content": text}
            answer = _answer(client, console, [*messages, asked], color, options)
            messages.extend([asked, {"role": "assistant", "content": answer}])

        try:
            if prompt is not None:
                return turn(prompt)
            console.print(
                f"{client.model_info().model}. /clear forgets the conversation; Ctrl-D ends it.", style="dim"
            )
        except grpc.RpcError as error:
            raise ErneError(_describe(error, address)) from None
        with contextlib.suppress(EOFError, KeyboardInterrupt):
            while True:
                text = console.input("\n[bold]> [/]").strip()
                try:
                    if text == "/clear":
                        del messages[bool(system) :]
                    elif text:
                        turn(text)
                except grpc.RpcError as error:
                    console.print(Text(_describe(error, address), "red"))
                except KeyboardInterrupt:
                    console.print("Stopped.", style="dim")
        return console.print()
