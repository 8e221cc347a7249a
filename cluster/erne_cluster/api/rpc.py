"""erne.v1.Inference and grpc.health.v1, as methods that Serve's gRPC proxy calls by name."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import unquote

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from erne_cluster.api.answer import Delta, ScoredToken
from erne_cluster.api.options import MAX_BODY_BYTES, Chat, Generation, Prompt, validate
from erne_cluster.api.service import Call, Service
from erne_cluster.router.faults import Failed, Forbidden, Refusal, TooLarge, UnknownModel
from erne_cluster.settings import is_loopback
from erne_proto import inference_pb2 as pb

Context = Any  # Serve's stand-in for grpc.ServicerContext


def _prompt(message: pb.Prompt | pb.GenerateRequest) -> Prompt:
    match message.WhichOneof("input"):
        case "text":
            return message.text
        case "token_ids":
            return list(message.token_ids.ids)
        case "chat":
            return validate(
                Chat, {"messages": [{"role": m.role, "content": m.content} for m in message.chat.messages]}
            )
    raise Refusal("input: set one of text, token_ids and chat", "input")


def translate(request: pb.GenerateRequest) -> tuple[list[Prompt], Generation]:
    fields = {
        field.name: value for field, value in request.ListFields() if field.name in Generation.model_fields
    }
    fields |= {"stop": list(request.stop), "stop_token_ids": list(request.stop_token_ids)}
    options = validate(Generation, fields | {"logit_bias": dict(request.logit_bias)})
    return [_prompt(one) for one in request.batch.prompts] if request.HasField("batch") else [
        _prompt(request)
    ], options


def peer_is_local(peer: str) -> bool:
    """`peer` is as gRPC gives it: ipv4:127.0.0.1:5000, or ipv6:%5B::1%5D:5000."""
    return is_loopback(unquote(peer).partition(":")[2].rpartition(":")[0].strip("[]"))


@contextmanager
def _statuses(context: Context) -> Iterator[None]:
    """Sets the call's status from any error. Serve then sends that status, and no traceback."""
    try:
        yield
    except Refusal as refusal:
        context.set_code(refusal.grpc_code)
        context.set_details(str(refusal))
        raise
    except Exception:
        context.set_code(Failed.grpc_code)
        context.set_details("internal error; the server's log has the cause")
        raise


class InferenceMethods:
    service: Service

    def _check_peer(self, context: Context) -> None:
        # Serve's gRPC proxy listens on every interface, whatever the host.
        if self.service.settings.loopback_only and not peer_is_local(context.peer()):
            raise Forbidden(f"this server was started for {self.service.settings.host} only")

    def _admit(self, request: Any, context: Context) -> None:
        self._check_peer(context)
        self.service.authorize(dict(context.invocation_metadata()).get("authorization"))
        if request.ByteSize() > MAX_BODY_BYTES:
            raise TooLarge(f"the request is larger than the limit of {MAX_BODY_BYTES} bytes")

    def _logprob(self, scored: ScoredToken) -> pb.TokenLogprob:
        def entry(token: int, value: float | None) -> pb.TokenLogprob:
            return pb.TokenLogprob(token_id=token, token=self.service.model.token_bytes(token), logprob=value)

        message = entry(scored.token, scored.logprob.value if scored.logprob else None)
        message.top.extend(entry(*top) for top in (scored.logprob.top if scored.logprob else ()))
        return message

    def _response(self, call: Call, deltas: list[Delta], last: bool) -> pb.GenerateResponse:
        choices = [
            pb.Choice(
                index=delta.index,
                text=delta.text,
                token_ids=delta.tokens,
                drafted=[pb.Span(start=start, end=end) for start, end in delta.drafted],
                logprobs=map(self._logprob, delta.logprobs),
                prompt_logprobs=map(self._logprob, delta.prompt_logprobs),
                finish_reason=delta.finish_reason,
            )
            for delta in deltas
        ]
        if not last:
            return pb.GenerateResponse(choices=choices)
        return pb.GenerateResponse(choices=choices, usage=call.usage, speculation=call.speculation)

    async def Generate(self, request: pb.GenerateRequest, grpc_context: Context) -> pb.GenerateResponse:
        with _statuses(grpc_context):
            self._admit(request, grpc_context)
            with closing(await self.service.start(*translate(request))) as call:
                return self._response(call, await call.whole(), last=True)

    async def GenerateStream(
        self, request: pb.GenerateRequest, grpc_context: Context
    ) -> AsyncIterator[pb.GenerateResponse]:
        with _statuses(grpc_context):
            self._admit(request, grpc_context)
            with closing(await self.service.start(*translate(request))) as call:
                async for deltas, last in call.stream():
                    yield self._response(call, deltas, last)

    async def GetModelInfo(self, request: pb.ModelInfoRequest, grpc_context: Context) -> pb.ModelInfo:
        with _statuses(grpc_context):
            self._admit(request, grpc_context)
            model = self.service.model
            return pb.ModelInfo(
                model=model.name,
                head=model.head,
                max_model_len=model.max_model_len,
                vocab_size=model.vocab_size,
                eos_token_ids=model.eos_token_ids,
                speculation=model.speculation,
            )

    async def Tokenize(self, request: pb.Prompt, grpc_context: Context) -> pb.TokenIds:
        with _statuses(grpc_context):
            self._admit(request, grpc_context)
            return pb.TokenIds(ids=await asyncio.to_thread(self.service.model.tokenize, _prompt(request)))

    async def Detokenize(self, request: pb.TokenIds, grpc_context: Context) -> pb.Text:
        with _statuses(grpc_context):
            self._admit(request, grpc_context)
            return pb.Text(text=await asyncio.to_thread(self.service.model.detokenize, list(request.ids)))

    def _health(self, request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        self._check_peer(context)
        if request.service not in ("", "erne.v1.Inference"):
            raise UnknownModel(f"no service {request.service[:100]!r} is served here")
        return HealthCheckResponse(status="SERVING" if self.service.healthy else "NOT_SERVING")

    async def Check(self, request: HealthCheckRequest, grpc_context: Context) -> HealthCheckResponse:
        with _statuses(grpc_context):
            return self._health(request, grpc_context)

    async def Watch(
        self, request: HealthCheckRequest, grpc_context: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        with _statuses(grpc_context):
            last = None
            while True:
                if (current := self._health(request, grpc_context)) != last:
                    yield (last := current)
                if self.service.router.closing:
                    return
                await asyncio.sleep(0.5)
