"""The router deployment: Serve's ingress for both APIs."""

import asyncio
import logging

from fastapi import FastAPI

from erne_cluster.api.http import build_http_app
from erne_cluster.api.rpc import InferenceMethods
from erne_cluster.api.service import Service
from erne_cluster.deployments.directory import PERIOD, Directory
from erne_cluster.router.router import Router
from erne_cluster.services import quieten_refusals
from erne_cluster.settings import Settings

logger = logging.getLogger(__name__)


class Ingress(InferenceMethods):
    def __init__(self, settings: Settings, *_deployed_with_it: object) -> None:
        quieten_refusals()
        if not settings.key and not settings.loopback_only:
            logger.warning(
                "Anyone who can reach %s may call: the router's node has no ERNE_API_KEY.", settings.host
            )
        self._directory = Directory()
        self.service = Service(settings, Router(settings, self._directory.secret))
        self._ticking = asyncio.get_running_loop().create_task(self._tick())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_http_app(self.service)

    async def _tick(self) -> None:
        members = self._directory.members
        while True:
            try:
                self.service.router.tick(
                    *await asyncio.to_thread(lambda: (members("verifier"), members("drafter")))
                )
            except Exception:
                logger.exception("Failed to look for replicas; trying again.")
            await asyncio.sleep(PERIOD)

    async def stop_admitting(self) -> None:
        """Returns when the requests in progress have ended."""
        await self.service.drain()

    async def is_ready(self) -> bool:
        router = self.service.router
        return self.service.healthy and (
            bool(router.drafters) or not self.service.settings.has_remote_drafters
        )
