"""A Ray cluster of one node, which reaches no other host and leaves nothing behind.

Ray reads its environment as it is imported, so this module imports it late.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from erne_cluster.settings.server import BLOCKING_HANDLES, Settings

_LONGEST_TEMP_ROOT = 20  # characters. Ray's sockets lie deep in its folder, and their paths must be short
_CPU_OBJECT_STORE = 256 << 20  # bytes. It holds only large primings, which grow with the model
_GPU_OBJECT_STORE = 2048 << 20

# These override the user's environment.
_STAY_LOCAL = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means: use 127.0.0.1
}
_SHARE_PORTS = {"SERVE_SOCKET_REUSE_PORT_ENABLED": "1"}  # the proxy binds beside `reserve_port`'s sockets
# The user's environment overrides these.
RAY_TUNING = {
    "RAY_SERVE_PROXY_USE_GRPC": "1",  # halves the cost of a streamed message
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),  # by default, messages stop at 4 MiB
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",  # the proxy then needs no second thread for a message
    "RAY_SERVE_FREEZE_GC_ON_STARTUP": "1",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen verifier would be given its handover's time
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
    "RAY_worker_niceness": "0",  # by default, even Ray's own housekeeping would interrupt a step
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def _remove_abandoned_folders(root: Path) -> None:
    """Remove this user's scratch folders whose lock nobody holds: their servers were killed."""
    for lock in root.glob("erne-*/in-use"):
        with contextlib.suppress(OSError), lock.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock.parent.lstat().st_uid == os.getuid():
                shutil.rmtree(lock.parent)


@contextlib.contextmanager
def scratch_folder(root: Path) -> Iterator[Path]:
    """A folder under `root` that is removed at the end or, after a kill, by the next server."""
    _remove_abandoned_folders(root)
    with tempfile.TemporaryDirectory(prefix="erne-", dir=root, ignore_cleanup_errors=True) as name:
        folder = Path(name)
        # The lock gets its name only once it is held, or another server could take the folder for abandoned.
        with (folder / "locking").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / "locking").rename(folder / "in-use")
            yield folder


def _temp_root() -> Path:
    root = tempfile.gettempdir()
    if len(root) > _LONGEST_TEMP_ROOT:
        return Path("/tmp")
    return Path(root)


def _set_environment() -> None:
    # HOME is about to change, and the caches must stay where they are.
    cache = Path(os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache")))
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    for name, value in RAY_TUNING.items():
        os.environ.setdefault(name, value)
    os.environ.update(_STAY_LOCAL | _SHARE_PORTS)
    os.environ.pop("RAY_ADDRESS", None)


def _move_home(home: Path) -> None:
    """Give Ray a home folder of its own, with the two files that it looks for there."""
    # Without this file, Ray probes the clouds' metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    # Without a token, Ray makes one and announces it.
    token = home / ".ray" / "auth_token"
    token.parent.mkdir(mode=0o700)
    token.touch(mode=0o600)
    token.write_text(secrets.token_hex(32))
    os.environ["HOME"] = str(home)
    os.environ.setdefault("RAY_TMPDIR", str(home))


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


@contextlib.contextmanager
def local_ray(settings: Settings) -> Iterator[None]:
    """Start Ray and connect to it. At the end, every child of this process is killed."""
    _set_environment()
    with scratch_folder(_temp_root()) as home:
        _move_home(home)
        import ray

        try:
            ray.init(
                address="local",  # never an address that an earlier cluster left behind
                num_cpus=max(2, os.cpu_count() or 1),
                include_dashboard=False,
                object_store_memory=_GPU_OBJECT_STORE if settings.verifiers.gpus else _CPU_OBJECT_STORE,
                logging_level=logging.ERROR,
            )
            os.environ.update(BLOCKING_HANDLES)  # only now, so that Ray's processes do not inherit it
            yield
        finally:
            children = psutil.Process().children(recursive=True)  # before any is orphaned
            ray.shutdown()
            _kill(children)
