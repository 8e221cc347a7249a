"""Where should a priming leave the gRPC stream for the object store? Round trips to a Serve replica, by size.

scripts/offline python benchmarks/priming.py
"""

import queue
import statistics
import time

import grpc
import numpy as np
import ray
from ray import serve

from erne_workers.transport import private


@serve.deployment(logging_config={"enable_access_log": False})
class Receiver:
    def __init__(self):
        self.server = private.PrivateServer("127.0.0.1", "secret", lambda messages: (b"" for _ in messages))

    async def address(self):
        return self.server.address

    async def prime(self, payload):
        return len(payload.tobytes())


def median_ms(send, payload) -> float:
    times = []
    for _ in range(15):
        began = time.perf_counter()
        send(payload)
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


ray.init(address="local", include_dashboard=False)
serve.start(proxy_location="Disabled")
receiver, outbox = serve.run(Receiver.bind()), queue.SimpleQueue()
channel = grpc.insecure_channel(receiver.address.remote().result(), private.OPTIONS)
replies = channel.stream_stream(private.METHOD)(
    iter(outbox.get, None), metadata=private.credentials("secret")
)
print("| KiB | gRPC stream, ms | Object store, ms |\n|---|---|---|")
for kib in (48, 1024, 4096, 8192, 24576):
    stream = median_ms(lambda data: outbox.put(data) or next(replies), bytes(kib << 10))
    store = median_ms(lambda data: receiver.prime.remote(data).result(), np.ones(kib << 10, np.uint8))
    print(f"| {kib} | {stream:.1f} | {store:.1f} |", flush=True)
outbox.put(None)
