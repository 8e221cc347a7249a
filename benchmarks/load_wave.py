"""Plots the depth that a running server chooses while its load rises and falls.

python benchmarks/load_wave.py PROMPTS OUT.png
"""

import asyncio
import itertools
import sys
import time
from pathlib import Path

import httpx
from matplotlib.figure import Figure

from erne_proto import AsyncClient
from erne_workers.prompts import read_prompts

STREAMS, SECONDS = (1, 4, 12, 48, 12, 4, 1), 7


async def record(chats) -> list[tuple[float, int, int]]:
    samples, streams, began = [], [], time.monotonic()
    async with AsyncClient() as client, httpx.AsyncClient() as http:

        async def keep_asking():
            for chat in chats:
                await client.generate(chat, max_tokens=128, temperature=0, speculation="auto")

        for phase, wanted in enumerate((*STREAMS, 0), 1):
            streams += [asyncio.create_task(keep_asking()) for _ in range(wanted - len(streams))]
            while len(streams) > wanted:
                streams.pop().cancel()
            while wanted and time.monotonic() < began + phase * SECONDS:
                await asyncio.sleep(0.25)
                (verifier,) = (await http.get("http://127.0.0.1:8000/status")).json()["verifiers"]
                if verifier["running"]:
                    samples.append((time.monotonic() - began, verifier["running"], verifier["depth"]))
    return samples


times, running, depths = zip(*asyncio.run(record(itertools.cycle(read_prompts(Path(sys.argv[1]))))))
figure = Figure(figsize=(7, 3.6), layout="constrained")
top, bottom = figure.subplots(2, sharex=True)
top.step(times, running)
top.set(ylabel="Streams", title="The depth that `auto` chose as the load rose and fell")
bottom.step(times, depths, color="tab:green")
bottom.set(xlabel="Seconds", ylabel="Draft depth", yticks=range(7))
figure.savefig(sys.argv[2], dpi=110)
