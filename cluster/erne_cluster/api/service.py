"""Runs generations for both APIs."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator
from dataclasses import asdict
from typing import Any

from erne_cluster.api.answer import Answer, Delta
from erne_cluster.api.metrics import Metrics
from erne_cluster.api.model import ServedModel
from erne_cluster.api.options import Generation, Prompt
from erne_cluster.router.faults import Refusal, Unauthenticated, Unavailable
from erne_cluster.router.router import Router
from erne_cluster.settings import Settings

# A streamed message costs Ray's proxy a millisecond or two, so chunks are merged: the more streams, the more.
CHUNK_SECONDS_PER_STREAM = 0.03
MIN_CHUNK_SECONDS, MAX_CHUNK_SECONDS = 0.05, 0.5


class Call:
    """The answers to one request. Whoever starts a call must close it."""

    def __init__(self, service: "Service", prompts: list[Prompt], options: Generation) -> None:
        self._router, self._metrics, self._n = service.router, service.metrics, options.n
        self._began = time.monotonic()
        self._news, self._urgent = asyncio.Event(), asyncio.Event()
        self._started: set[Answer] = set()
        self.answers = [
            Answer(index, request, options, service.model, self._changed)
            for index, request in enumerate(service.model.requests(prompts, options))
        ]

    def _changed(self, answer: Answer) -> None:
        if answer.finish_reason:
            self._router.cancel(
                answer.request.id
            )  # in case it was a stop string, which the verifier cannot see
            self._metrics.count_answer(answer, self._began)
        if answer.refusal:
            self._metrics.count_refusal(answer.refusal)
        if answer.finish_reason or answer.refusal or answer not in self._started:
            self._started.add(answer)
            self._urgent.set()
        self._news.set()

    def _is_done(self) -> bool:
        for answer in self.answers:
            if answer.refusal:
                raise answer.refusal
        return all(answer.finish_reason for answer in self.answers)

    def _take(self) -> list[Delta]:
        return [delta for answer in self.answers if (delta := answer.take())]

    async def whole(self) -> list[Delta]:
        while not self._is_done():
            await self._urgent.wait()
            self._urgent.clear()
        return self._take()

    async def stream(self) -> AsyncIterator[tuple[list[Delta], bool]]:
        """Batches of deltas, and whether each is the last. First and last tokens never wait."""
        while True:
            await self._news.wait()
            self._news.clear()
            self._urgent.clear()
            done = self._is_done()
            yield self._take(), done
            if done:
                return
            pause = min(
                MAX_CHUNK_SECONDS, max(MIN_CHUNK_SECONDS, CHUNK_SECONDS_PER_STREAM * len(self._router.jobs))
            )
            timer = asyncio.get_running_loop().call_later(pause, self._urgent.set)
            await self._urgent.wait()
            timer.cancel()

    def close(self) -> None:
        for answer in reversed(self.answers):
            if answer.request.id in self._router.jobs:
                self._router.cancel(answer.request.id)
                self._metrics.count_cancelled(answer)

    @property
    def usage(self) -> dict[str, int]:
        distinct = self.answers[:: self._n]
        return {
            "prompt_tokens": sum(len(answer.request.prompt) for answer in distinct),
            "completion_tokens": sum(answer.generated for answer in self.answers),
            "cached_tokens": sum(answer.cached_tokens for answer in distinct),
        }

    @property
    def speculation(self) -> dict[str, int]:
        return {
            key: sum(getattr(answer, key) for answer in self.answers)
            for key in ("steps", "drafted", "accepted")
        }


class Service:
    def __init__(self, settings: Settings, router: Router) -> None:
        self.settings, self.router = settings, router
        self.model, self.metrics = ServedModel(settings), Metrics(router, settings.name)
        self._key = settings.key

    @property
    def healthy(self) -> bool:
        return bool(self.router.ready) and not self.router.closing

    def authorize(self, authorization: str | None) -> None:
        scheme, _, offered = (authorization or "").partition(" ")
        if self._key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(offered.strip().encode(), self._key.encode())
        ):
            raise Unauthenticated("a valid API key is needed, as `Authorization: Bearer KEY`")

    async def start(self, prompts: list[Prompt], options: Generation) -> Call:
        try:
            self.router.check_room(1)  # before the work of tokenizing
            call = await asyncio.to_thread(Call, self, prompts, options)
            self.router.submit([(answer.request, answer) for answer in call.answers])
        except Refusal as refusal:
            self.metrics.count_refusal(refusal)
            raise
        return call

    async def drain(self) -> None:
        """Refuse new requests, and give those in progress `drain_timeout` to end."""
        self.router.closing = True
        deadline = time.monotonic() + self.settings.drain_timeout
        while self.router.jobs and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        self.router.refuse_all(Unavailable("the server shut down before this answer ended"))

    def status(self) -> dict[str, Any]:
        verifiers = [
            {"id": replica.member.id, "node": replica.member.node, "pids": replica.member.pids}
            | {key: value for key, value in vars(replica.status).items() if key != "stats"}
            | {"ceiling": replica.commands.ceiling}
            for replica in self.router.ready
        ]
        drafters = [
            {"id": member.id, "node": member.node, "pid": member.pids[0], "sequences": member.sequences}
            for member in self.router.drafters
        ]
        queue, limits = len(self.router.queue), asdict(self.router.limits)
        return {
            "model": self.model.name,
            "queued": queue,
            "limits": limits,
            "verifiers": verifiers,
            "drafters": drafters,
        }
