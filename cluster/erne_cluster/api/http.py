"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from erne_cluster.api import openai
from erne_cluster.api.options import MAX_BODY_BYTES, Model, parse_json, validate
from erne_cluster.api.service import Call, Service
from erne_cluster.router.faults import Failed, Refusal, TooLarge
from erne_cluster.settings import AutoLimits

Result = TypeVar("Result")

_BODIES = openai.ChatBody, openai.CompletionBody, openai.TokenizeBody, openai.DetokenizeBody, AutoLimits
_INLINE_BYTES = 16 << 10  # a larger body is parsed in a thread


async def _read_json(request: Request) -> dict[str, Any]:
    too_large = TooLarge(f"the request body is larger than the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return await _maybe_in_thread(len(body), lambda: parse_json(bytes(body), "the request body"))


async def _maybe_in_thread(size: int, work: Callable[[], Result]) -> Result:
    return work() if size <= _INLINE_BYTES else await asyncio.to_thread(work)


async def _read(request: Request, shape: type[Model]) -> Model:
    data = await _read_json(request)
    size = int(request.headers.get("content-length", MAX_BODY_BYTES))
    return await _maybe_in_thread(size, lambda: validate(shape, data))


def _takes(shape: type[BaseModel]) -> dict[str, Any]:
    """Bodies are read by hand, to bound them, so the description has to be told of them."""
    schema = {"$ref": f"#/components/schemas/{shape.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


def _refuse(refusal: Refusal) -> Response:
    retry = {"Retry-After": "1"} if refusal.http_status in (429, 503) else {}
    return Response(json.dumps(openai.error_body(refusal)), refusal.http_status, retry, "application/json")


class _Stream(StreamingResponse):
    """Closes its call however it ends, even if it is never iterated."""

    def __init__(self, call: Call, reply: openai.Reply) -> None:
        super().__init__(self._events(reply), media_type="text/event-stream")
        self._call = call

    async def _events(self, reply: openai.Reply) -> AsyncIterator[str]:
        try:
            async for deltas, last in self._call.stream():
                events = [f"data: {json.dumps(chunk)}\n\n" for chunk in reply.chunks(deltas, last)]
                yield "".join(events) + "data: [DONE]\n\n" * last
        except Refusal as refusal:
            yield f"data: {json.dumps(openai.error_body(refusal))}\n\ndata: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._call.close()


async def _generate(service: Service, body: openai.Body) -> Response:
    call = await service.start(*body.translate())
    reply = openai.Reply(body, call, service.model)
    if body.stream:
        return _Stream(call, reply)
    try:
        return Response(json.dumps(reply.whole(await call.whole())), media_type="application/json")
    finally:
        call.close()


def _guarded_routes(service: Service) -> APIRouter:
    async def authorize(request: Request) -> None:
        service.authorize(request.headers.get("authorization"))

    routes, model, started = APIRouter(dependencies=[Depends(authorize)]), service.model, int(time.time())

    @routes.post("/v1/chat/completions", openapi_extra=_takes(openai.ChatBody))
    async def chat(request: Request) -> Response:
        return await _generate(service, await _read(request, openai.ChatBody))

    @routes.post("/v1/completions", openapi_extra=_takes(openai.CompletionBody))
    async def completions(request: Request) -> Response:
        return await _generate(service, await _read(request, openai.CompletionBody))

    def card() -> openai.Json:
        own = {"root": model.source, "max_model_len": model.max_model_len}
        return {"id": model.name, "object": "model", "created": started, "owned_by": "erne"} | own

    @routes.get("/v1/models")
    async def models() -> openai.Json:
        return {"object": "list", "data": [card()]}

    @routes.get("/v1/models/{name:path}")
    async def one_model(name: str) -> openai.Json:
        model.check_name(name)
        return card()

    @routes.post("/tokenize", openapi_extra=_takes(openai.TokenizeBody))
    async def tokenize(request: Request) -> Response:
        body = await _read(request, openai.TokenizeBody)
        model.check_name(body.model)
        flags = body.add_special_tokens, body.add_generation_prompt
        tokens = await asyncio.to_thread(model.tokenize, body.translate(), *flags)
        return JSONResponse({"count": len(tokens), "max_model_len": model.max_model_len, "tokens": tokens})

    @routes.post("/detokenize", openapi_extra=_takes(openai.DetokenizeBody))
    async def detokenize(request: Request) -> openai.Json:
        body = await _read(request, openai.DetokenizeBody)
        model.check_name(body.model)
        return {"prompt": await asyncio.to_thread(model.detokenize, body.tokens)}

    @routes.get("/status")
    async def status() -> openai.Json:
        return service.status()

    @routes.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @routes.patch("/limits", openapi_extra=_takes(AutoLimits))
    async def limits(request: Request) -> openai.Json:
        changes = await _read_json(request)
        service.router.limits = validate(AutoLimits, asdict(service.router.limits) | changes).to_limits()
        return asdict(service.router.limits)

    @routes.get("/openapi.json", include_in_schema=False)
    async def description(request: Request) -> openai.Json:
        bodies = [(body, "validation") for body in _BODIES]
        _, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
        document: openai.Json = request.app.openapi()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    return routes


def build_http_app(service: Service) -> FastAPI:
    app = FastAPI(title="Erne", openapi_url=None)
    app.include_router(_guarded_routes(service))

    @app.get("/health")
    async def health() -> Response:
        if service.healthy:
            return JSONResponse({"status": "ok"})
        return JSONResponse(
            {"status": "draining" if service.router.closing else "no verifier can serve"}, 503
        )

    @app.exception_handler(Refusal)
    async def refused(_: Request, refusal: Refusal) -> Response:
        return _refuse(refusal)

    @app.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        refusal = Refusal(f"{error.detail}: {request.method} {request.url.path[:100]}")
        refusal.http_status = error.status_code
        response = _refuse(refusal)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def failed(_: Request, error: Exception) -> Response:
        return _refuse(Failed("internal error; the server's log has the cause"))

    return app
