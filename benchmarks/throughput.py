"""Each black-box analyzer against a stand-in service, beside a plain SDK loop: python -m benchmarks.throughput"""

import argparse
import math
import multiprocessing
import os
import platform
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing.connection import Connection
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import openai
from PIL import Image

import mechdx
from tests import asked
from tests.standins import Request, StandIn, completion

LATENCY, AT_ONCE = 0.2, 32
LIMIT = AT_ONCE / LATENCY


def script(request: Request) -> Any:
    media = sum(len(part["image_url"]["url"]) for part in request.parts if "image_url" in part)
    reply = asked.guesser(request.text, media, request.body.get("temperature"), request.body.get("seed"), None)
    body = completion(reply.text, steps=list(zip(reply.tokens, reply.logprobs, strict=True)) * request.odds)
    body["usage"]["prompt_tokens"] += media
    return body


def serve(pipe: Connection) -> None:
    """Gives its address; then, whenever it is asked, how many requests have come since."""
    with StandIn(script, LATENCY, AT_ONCE) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send(len(server.requests))
            server.requests.clear()


def cases_for(analyzer: Any, n: int, side: int) -> list[mechdx.Case]:
    """All different, so that the cache spares no call but those that a case itself repeats."""
    samples, cases = asked.cases_for(analyzer), []
    for index in range(n):
        case = samples[index % len(samples)]
        noise = np.random.default_rng(index).integers(0, 256, (side // 8, side // 8, 3), dtype="uint8")
        image = None if case.image is None else Image.fromarray(noise).resize((side, side))
        cases.append(replace(case, prompt=f"On day {index}: {case.prompt}", id=index, image=image))
    return cases


def plain_loop(url: str, calls: int) -> float:
    client = openai.OpenAI(base_url=url, api_key="none")

    def call(index: int) -> object:
        return client.chat.completions.create(model="toy", messages=[{"role": "user", "content": f"Day {index}?"}])

    call(-1)
    began = time.perf_counter()
    with ThreadPoolExecutor(AT_ONCE) as pool:
        list(pool.map(call, range(calls)))
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keys", nargs="*", help="analyzers; by default all that only ask")
    parser.add_argument("--calls", type=int, default=2400, help="each analyzer gets cases for about this many")
    parser.add_argument("--side", type=int, default=224, help="of the images, in pixels")
    args = parser.parse_args()
    pipe, far = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=[far], daemon=True).start()
    url = pipe.recv()

    def received() -> int:
        pipe.send(True)
        return int(pipe.recv())

    def row(name: str, cases: object, calls: int, seconds: float, cpu: float) -> None:
        cells = [name, cases, calls, f"{seconds:.1f}", f"{calls / seconds / LIMIT:.0%}", f"{1000 * cpu / calls:.1f}"]
        print("|", " | ".join(map(str, cells)), "|", flush=True)

    print(f"{platform.machine()}, {os.cpu_count()} cores, openai {openai.__version__}; limit {LIMIT:g} calls a second")
    print("\n| | Cases | Calls | Seconds | Of the limit | CPU ms a call |\n|---|---|---|---|---|---|")
    cpu = time.process_time()
    row(f"The SDK in {AT_ONCE} threads", "", args.calls, plain_loop(url, args.calls), time.process_time() - cpu)
    for analyzer in [mechdx.registry.analyzers.get(key) for key in args.keys] or asked.ANALYZERS:
        with TemporaryDirectory() as folder:
            os.environ["MECHDX_CACHE"] = folder
            model = mechdx.load("openai:toy", base_url=url, api_key="none", concurrency=AT_ONCE)
            # A short run loads what the analyzer imports, and shows how many calls a case takes.
            warm = analyzer().run(model, cases_for(analyzer, 2, args.side), progress=False)
            mechdx.clear_cache()
            cases = cases_for(analyzer, math.ceil(2 * args.calls / warm.about["calls"]["made"]), args.side)
            received()
            began, cpu = time.perf_counter(), time.process_time()
            result = analyzer().run(model, cases, progress=False)
            seconds, cpu, made = time.perf_counter() - began, time.process_time() - cpu, result.about["calls"]["made"]
            assert result.summary["n_ok"] == len(cases), result.caveats
            assert received() == made, "some requests were turned away and sent again"
            row(f"`{analyzer.key}`", len(cases), made, seconds, cpu)


if __name__ == "__main__":
    main()
