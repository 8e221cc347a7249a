"""How replicas find each other: announcements in Ray's key-value store, which Ray's own token guards."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from typing import Literal

import msgspec
from ray import serve
from ray.experimental import internal_kv as kv

from erne_cluster.router.replica import Member

logger = logging.getLogger(__name__)

Role = Literal["verifier", "drafter"]

PERIOD = 0.5  # seconds between announcements, and between looks
SILENCE = 3.0  # a member that has not announced itself for this long is gone
_FORGET = 120.0


def repeat(work: Callable[[], None], name: str) -> Callable[[], None]:
    """Calls `work` every PERIOD in a thread, until the returned function is called."""
    stopped = threading.Event()

    def run() -> None:
        while not stopped.is_set():
            try:
                work()
            except Exception:
                logger.exception("Failed at %s; trying again.", name)
            stopped.wait(PERIOD)

    thread = threading.Thread(target=run, name=name, daemon=True)
    thread.start()

    def stop() -> None:
        stopped.set()
        thread.join()

    return stop


class Directory:
    def __init__(self) -> None:
        context = serve.get_replica_context()
        self.own_id: str = context.replica_id.unique_id
        self._namespace = f"erne/{context.app_name}"
        self._seen: dict[bytes, tuple[bytes, float]] = {}  # timed by the reader's clock: nodes' clocks differ
        kv._internal_kv_put("secret", secrets.token_hex(32), overwrite=False, namespace=self._namespace)
        self.secret: str = kv._internal_kv_get("secret", namespace=self._namespace).decode()

    def announce(self, role: Role, describe: Callable[[], Member]) -> Callable[[], None]:
        """Keeps this replica listed, until the returned function is called."""
        key = f"{role}/{self.own_id}"

        def put() -> None:
            kv._internal_kv_put(
                key, msgspec.json.encode((describe(), time.time())), namespace=self._namespace
            )

        stop = repeat(put, "announcing")

        def withdraw() -> None:
            stop()
            kv._internal_kv_del(key, namespace=self._namespace)

        return withdraw

    def members(self, role: Role) -> list[Member]:
        members = []
        for key in sorted(kv._internal_kv_list(f"{role}/", namespace=self._namespace)):
            if not (value := kv._internal_kv_get(key, namespace=self._namespace)):
                continue
            if key not in self._seen or self._seen[key][0] != value:
                self._seen[key] = value, time.monotonic()
            if (age := time.monotonic() - self._seen[key][1]) < SILENCE:
                members.append(msgspec.json.decode(value, type=tuple[Member, float])[0])
            elif age > _FORGET:
                kv._internal_kv_del(key, namespace=self._namespace)
                del self._seen[key]
        return members
