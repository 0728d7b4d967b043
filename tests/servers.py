"""Real servers on loopback, and what every one of them must do."""

import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import replace

from tests import asked

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT_ANALYZERS = [one for one in asked.ANALYZERS if not one.why_not_case(replace(asked.cases_for(one)[0], image=None))]


@contextmanager
def serving(command, log):
    """The address of a server that takes --host and --port, and answers at /health."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command, deadline = [*command, "--host", "127.0.0.1", "--port", str(port)], time.monotonic() + 300
    with log.open("wb") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not _healthy(port):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def _healthy(port):
    with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5):
        return True
    return False


def assert_runs(analyzer, model, n_cases, max_new_tokens):
    """No case fails, and a second run is the same and free. So small a model may leave a case without an answer."""
    made = analyzer(**asked.quick(analyzer), max_new_tokens=max_new_tokens)
    cases = [replace(case, image=None) for case in asked.cases_for(analyzer)[:n_cases]]
    if analyzer.key in ("cot_faithfulness", "step_rollout_value", "self_repair"):  # a few tokens hold no chain
        cases = [replace(case, observed="Tom has 2 apples.\nThen 2 + 4 = 6.\nAnswer: A") for case in cases]
    result, again = (made.run(model, cases, progress=False) for _ in range(2))
    calls = result.about["calls"]
    assert result.summary["n_error"] == 0, result.caveats
    assert 0 < calls.get("made", 0) + calls.get("cache_hits", 0) <= calls["estimated"]
    assert again.table.equals(result.table) and "made" not in again.about["calls"]
    assert all(result.plot(view.name).data for view in result.views)
    print(result)
    return result
