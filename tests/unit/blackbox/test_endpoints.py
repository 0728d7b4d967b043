"""The API backends, through the real SDKs, against stand-ins."""

import base64
import io
import json
import logging
import math
import socket
import subprocess
import sys
import threading
import time
import traceback
import wave

import numpy as np
import pytest
from PIL import Image

import mechdx
from mechdx import Capability, Case, MechdxError
from mechdx.core.errors import CallFailed, CaseError, RemoteFailure
from mechdx.core.reply import ToolCall
from mechdx.media.clips import read_video
from mechdx.media.edits import blanked, with_items
from mechdx.media.file_bytes import packed
from mechdx.media.items import read_media
from tests.support.endpoints import CASES, KEY, WEATHER, ask, consistency, every
from tests.support.paths import ROOT
from tests.support.standins import DROP, HANG, Raw, StandIn, by_chance, completion, error, generation, in_turn, isolate

both = pytest.mark.parametrize("service", ["openai", "gemini"])
KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path / "cache")


@pytest.fixture
def server():
    with StandIn() as server:
        yield server


def test_loading(server, monkeypatch):
    for name, options, message in [
        ("openai:gpt", {}, "OPENAI_API_KEY"),
        ("gemini-2.5-pro", {}, "GEMINI_API_KEY"),
        ("anthropic:claude", {}, "ANTHROPIC_API_KEY"),
        ("step-1o-vision", {}, "`base_url`"),
        ("openai:", {}, "name is missing"),
        ("openai:x", {"base_url": "localhost:8000"}, "begins with http"),
        ("openai:x", {"base_url": server.url, "device": "cpu"}, "`device` cannot be used"),
        ("openai:x", {"base_url": server.url, "concurrency": 0}, "at least 1"),
        ("openai:x", {"base_url": server.url, "timeout": 0}, "above 0"),
        ("openai:x", {"base_url": server.url, "api_key": "a\nb"}, "line break"),
        ("openai:x", {"backend": "transformer_lens"}, "never loads"),
    ]:
        with pytest.raises(MechdxError, match=message):
            mechdx.load(name, **options)

    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/v1/")
    ask(mechdx.load("nemotron-3-nano-4b-fp8"))
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    ask(mechdx.load("openai:llama3:8b", extra_body={"top_k": 1}))
    keyless, keyed = server.requests
    assert keyless.body["model"].startswith("nvidia/") and keyless.path == "/v1/chat/completions"
    assert keyless.body["chat_template_kwargs"] == {"enable_thinking": False}
    assert keyed.headers["authorization"] == f"Bearer {KEY}"
    assert keyed.body == {"model": "llama3:8b", "messages": keyed.body["messages"], "temperature": 0, "top_k": 1}

    monkeypatch.setitem(sys.modules, "openai", None)
    monkeypatch.setitem(sys.modules, "google.genai", None)
    monkeypatch.setitem(sys.modules, "anthropic", None)
    for service in ("openai", "gemini", "anthropic"):
        with pytest.raises(MechdxError, match=r"mechdx\[api\]"):
            server.load(service)


def test_gemini_thinks_as_little_as_it_may(server):
    def script(request):
        refused = "3.7" in request.path and "MINIMAL" in str(request.settings)
        return error(400, "Thinking level MINIMAL is not supported for this model.") if refused else "Hello"

    server.script = script
    for key, thinking, sent in [
        ("gemini-2.5-flash", None, [0]),
        ("gemini-2.5-pro", False, [128]),
        ("gemini-2.5-flash", True, [True, -1]),
        ("gemini-3.5-flash", None, ["MINIMAL"]),
        ("gemini-3.7-flash", None, ["LOW"]),
        ("gemini:gemini-2.0-flash", False, []),
    ]:
        reply = ask(mechdx.load(key, base_url=server.url, thinking=thinking))
        assert list(server.requests[-1].settings.get("thinkingConfig", {}).values()) == sent
        assert bool(reply.notes) == ("3.7" in key)


@both
def test_a_run_is_foreseen_counted_capped_and_paid_once(server, service):
    model = server.load(service, cache=True)
    assert mechdx.estimate("self_consistency", model, CASES, n_samples=3).calls == 48
    with pytest.raises(MechdxError, match="48 calls, more than max_calls=47"):
        consistency(model, max_calls=47)
    assert not server.requests

    first = consistency(model, max_calls=48)
    tokens = {"prompt_tokens": 240, "reply_tokens": 96}
    assert first.about["calls"] == {"estimated": 48, "made": 48, "requests": 48, **tokens}
    seeds = [request.settings["seed"] for request in server.requests if request.settings["temperature"]]
    assert len(set(seeds)) == 36 and max(seeds) < 2**31

    estimate = mechdx.estimate("self_consistency", server.load(service, cache=True), CASES, n_samples=4)
    assert (estimate.calls, estimate.cached) == (12, 48)
    again = consistency(server.load(service, cache=True), max_calls=0)
    assert again.about["calls"] == {"estimated": 48, "cache_hits": 48} and len(server.requests) == 48
    assert again.table.equals(first.table) and again.caveats == first.caveats
    assert consistency(server.load(service, cache=False)).table.equals(first.table) and len(server.requests) == 96


def test_concurrency_is_bounded_across_runs(server):
    server.latency = 0.05
    model = server.load(concurrency=4, cache=False)
    runs = [threading.Thread(target=model.replies, args=[CASES]) for _ in range(3)]
    [run.start() for run in runs], [run.join() for run in runs]
    assert (len(server.requests), server.peak) == (36, 4)


@every
@pytest.mark.parametrize("fault", [error(429, "Slow down."), error(500, "Oops."), Raw(b"<html>", 502), DROP])
def test_passing_faults_are_retried(server, service, fault):
    server.script = in_turn(*[fault] * 6, "Hello")
    assert ask(server.load(service)).text == "Hello" and len(server.requests) == 7


@every
def test_a_hang_times_out(server, service):
    server.script = in_turn(HANG, "Hello")
    assert ask(server.load(service, timeout=0.5)).text == "Hello" and len(server.requests) == 2
    server.script = in_turn(HANG)
    with pytest.raises(CallFailed, match=r"longer `timeout`.*timed out after 0\.03 seconds"):
        ask(server.load(service, timeout=0.03), "Again")


@both
@pytest.mark.parametrize(
    "fault",
    [error(500, "Oops."), error(400, "No."), Raw(b'{"choi'), Raw([1]), {}, {"choices": [7], "candidates": [7]}],
)
def test_one_cases_failures_spare_the_rest_and_are_not_kept(server, service, fault):
    server.script = lambda request: fault if "is 1 " in request.text else by_chance(request)
    result = consistency(server.load(service), CASES[:3], n_samples=5)
    assert list(result.table["status"]) == ["ok", "error", "ok"] and server.url in result.table["reason"][1]
    server.script = by_chance
    assert consistency(server.load(service), CASES[:3], n_samples=5).summary["n_ok"] == 3


@pytest.mark.parametrize(
    ("service", "fault", "message"),
    [
        ("openai", error(401, "Incorrect API key."), "refuses the key.*OPENAI_API_KEY"),
        ("openai", error(429, "You exceeded your current quota.", code="insufficient_quota"), "quota or credit"),
        ("openai", error(404, "The model `toy` does not exist."), "does not know this model"),
        ("anthropic", error(401, "invalid x-api-key"), "refuses the key.*ANTHROPIC_API_KEY"),
        ("anthropic", error(400, "Your credit balance is too low to access the API."), "quota or credit"),
        ("gemini", error(400, "API key not valid.", details=[{"reason": "API_KEY_INVALID"}]), "GEMINI_API_KEY"),
        ("gemini", error(429, "Quota exceeded.", details=[{"quotaId": "RequestsPerDayPerProject"}]), "quota or"),
        ("gemini", error(404, "models/toy is not found."), "does not know this model"),
    ],
)
def test_what_no_retry_can_mend_stops_the_run_at_once(server, service, fault, message):
    server.script = in_turn(fault)
    with pytest.raises(RemoteFailure, match=message):
        consistency(server.load(service, concurrency=1))
    assert len(server.requests) == 1


@every
@pytest.mark.parametrize("fault", [error(402, "Pay."), error(503, "Down."), Raw(b"<html>")])
def test_a_service_that_fails_midway_leaves_the_finished_cases(server, service, fault):
    server.script = in_turn(*["It is 1."] * 8, fault)
    result = consistency(server.load(service, concurrency=1))
    assert list(result.table["status"]) == ["ok"] * 2 + ["error"] * 10
    assert "stopped after repeated failures" in result.table["reason"][11]
    assert len({request.text for request in server.requests}) <= 2 + 3 + 1  # the last is the probe


@every
def test_nothing_listening(service, monkeypatch):
    tries, connect = [], socket.create_connection
    monkeypatch.setattr(socket, "create_connection", lambda *given, **more: tries.append(1) or connect(*given, **more))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        model = mechdx.load(f"{service}:toy", base_url=f"http://127.0.0.1:{deaf.getsockname()[1]}", concurrency=1)
        with pytest.raises(RemoteFailure, match=r"cannot be reached\. Start the server"):
            consistency(model)
    assert len(tries) == 2


@pytest.mark.parametrize(
    ("service", "body", "outcome"),
    [
        ("openai", completion(None, "length", reasoning="Hmm"), "truncated"),
        ("openai", completion(None, refusal="I cannot."), "refused"),
        ("openai", completion("It is 0", "content_filter"), "filtered"),
        ("openai", error(400, "Filtered.", code="content_filter"), "filtered"),
        ("openai", completion(None), "empty"),
        ("gemini", generation(None, "MAX_TOKENS"), "truncated"),
        ("gemini", generation([{"text": "It is 0", "thought": True}], "MAX_TOKENS"), "truncated"),
        ("gemini", generation([{"text": "It is"}], "SOMETHING_NEW"), "truncated"),
        ("gemini", generation(None, "SAFETY"), "filtered"),
        ("gemini", generation(None, "RECITATION"), "filtered"),
        ("gemini", {"promptFeedback": {"blockReason": "OTHER"}}, "filtered"),
        ("gemini", generation(None), "empty"),
    ],
)
def test_a_reply_with_no_answer_is_not_a_wrong_one(server, service, body, outcome):
    server.script = lambda request: "It is 0." if request.settings["temperature"] else body
    row = consistency(server.load(service), CASES[:1]).table.iloc[0]
    assert (row["status"], row["outcome"], row["label"]) == ("ok", outcome, "unknown")


def test_thoughts_are_kept_apart(server):
    thought = generation([{"text": "Hmm", "thought": True}, {"text": "4"}])
    thought["usageMetadata"]["thoughtsTokenCount"] = 30
    server.script = in_turn(completion("4", reasoning_content="Hmm") | {"model": "other.gguf"}, thought)
    replies = ask(server.load(thinking=False)), ask(server.load("gemini"))
    assert [(one.text, one.reasoning, one.usage["reply_tokens"]) for one in replies] == [
        ("4", "Hmm", n) for n in (2, 32)
    ]
    assert "despite thinking=False" in replies[0].notes[0] and "answered as 'other.gguf'" in replies[0].notes[1]


@both
def test_given_text_is_never_scored(server, service):
    server.script = in_turn("Paris")
    model = server.load(service)
    assert model.lacks(Capability.LOGPROBS) is None and not model.scores and not model.prefills
    with pytest.raises(MechdxError, match="cannot score given text"):
        ask(model, "The capital of Italy is", score=" Rome")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("text", "steps", "tokens", "logprobs"),
    [
        ("a é", [("a", -1), (b" \xc3", -2), (b"\xa9", -3), ("", -4)], ["a", " ", "é"], [-1, -2, -3]),
        ("猫!", [(b"\xe7", -1), (b"\x8c", -2), (b"\xab", -3), ("!", -4)], ["", "", "猫", "!"], [-1, -2, -3, -4]),
        ("end", [("<think>end</think>", -1), ("\n\nend", -2), ("<|im_end|>", -3)], ["end"], [-2]),
        (" a b\n", [("a", -1), (" b", -2)], [" a", " b\n"], [-1, -2]),
        ("a b", [("a", -9999.0), (" b", -2)], ["a", " b"], [-7, -2]),
        ("a long reply", [("a", -1)], [], []),
    ],
)
def test_tokens_spell_the_text(server, text, steps, tokens, logprobs):
    server.script = in_turn(completion(text, steps=steps))
    reply = ask(server.load(), top=2)
    assert (reply.tokens, reply.logprobs) == (tokens, logprobs) and len(reply.top) == len(tokens)
    assert all(p > -100 for step in reply.top for _, p in step)
    assert bool(reply.notes) == (not tokens or -7 in logprobs)


def test_geminis_tokens(server):
    steps = [("▁Oui", 0.0), ("▁", -1.0), ("<0xC3>", -2.0), ("<0xA9>", -3.0)]
    server.script = in_turn(generation([{"text": "Oui é"}], steps=steps))
    reply = ask(server.load("gemini"), top=50)
    assert (reply.tokens, reply.logprobs) == (["Oui", " ", "", "é"], [0, -1, -2, -3])
    assert math.exp(reply.top[0][0][1]) == 1 and server.requests[0].settings["logprobs"] == 20


@both
@pytest.mark.parametrize("refuses", [False, True])
def test_an_endpoint_without_logprobs(server, service, refuses):
    plain = completion("Hello") | generation([{"text": "Hello"}])
    server.script = lambda request: error(400, "Logprobs is not enabled.") if refuses and request.odds else plain
    model = server.load(service)
    assert model.lacks(Capability.LOGPROBS, prove=False) is None and not server.requests
    for prompt in "ab":
        asked, reply = len(server.requests), ask(model, prompt, top=3)
        assert reply.text == "Hello" and not reply.logprobs and "log-probabilities" in reply.notes[0]
    assert len(server.requests) == asked + 1 and model.lacks(Capability.LOGPROBS, prove=False)

    assert server.load(service, cache=True).lacks(Capability.LOGPROBS)
    asked = len(server.requests)
    assert server.load(service, cache=True).lacks(Capability.LOGPROBS) and len(server.requests) == asked


def test_refused_parameters_are_adapted_once_and_noted(server):
    def reasoner(request):
        if request.body.get("top_logprobs", 0) > 5:
            return error(400, "Invalid value for 'top_logprobs': must be less than or equal to 5.")
        refused = [name for name in ("temperature", "seed", "max_tokens") if name in request.body]
        return error(400, f"Unsupported parameter: '{refused[0]}' is not supported.") if refused else "It is 1."

    server.script = reasoner
    result = consistency(model := server.load(concurrency=1, cache=True), max_new_tokens=9)
    assert len(server.requests) == 48 + 5 and server.requests[-1].body["max_completion_tokens"] == 9
    for name in ("`temperature`", "`seed`", "`max_completion_tokens`"):
        assert sum(f"toy refuses {name}" in text or f"as {name}" in text for text in result.caveats) == 1
    again = consistency(server.load(cache=True), max_new_tokens=9, max_calls=0)  # it has learnt nothing
    assert sorted(again.caveats) == sorted(result.caveats)
    assert ask(model, top=20).logprobs and server.requests[-1].body["top_logprobs"] == 5


def test_tool_calls_both_ways(server):
    calls = [
        {"id": city, "type": "function", "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Oslo", "Lima")
    ]
    talk = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": None, "tool_calls": calls},
        *({"role": "tool", "tool_call_id": city, "content": f"{city}: rain"} for city in ("Oslo", "Lima")),
    ]
    broken = {"id": "x", "function": {"name": "weather", "arguments": '{"city'}}
    server.script = in_turn(
        completion(None, "tool_calls", tool_calls=[calls[0], broken]),
        generation([{"functionCall": {"name": "weather", "args": {"city": "Oslo"}}}]),
    )
    first, second = (ask(server.load(service), talk, tools=[WEATHER]) for service in ("openai", "gemini"))
    assert first.tool_calls == [ToolCall("weather", {"city": "Oslo"}, "Oslo"), ToolCall("weather", '{"city', "x")]
    assert second.tool_calls == [ToolCall("weather", {"city": "Oslo"})]
    assert {(one.finish_reason, one.outcome) for one in (first, second)} == {("tool_calls", "complete")}

    openai, gemini = (request.body for request in server.requests)
    assert openai["messages"] == talk and openai["tools"] == [{"type": "function", "function": WEATHER}]
    assert gemini["systemInstruction"]["parts"] == [{"text": "Be brief."}]
    assert WEATHER["parameters"] in gemini["tools"][0]["functionDeclarations"][0].values()
    _, asked, results = gemini["contents"]
    assert [part["functionCall"]["args"]["city"] for part in asked["parts"]] == ["Oslo", "Lima"]
    assert [part["functionResponse"] for part in results["parts"]] == [
        {"name": "weather", "response": {"output": f"{city}: rain"}} for city in ("Oslo", "Lima")
    ]

    assert server.load("gemini").lacks(Capability.TOOL_CALLS) is None
    server.script = in_turn(error(400, "toy does not support tools"))
    assert "does not take tools" in server.load().lacks(Capability.TOOL_CALLS)


def sent_media(request):
    for part in request.parts:
        if inline := part.get("inlineData"):
            yield inline.get("mimeType") or inline["mime_type"], base64.urlsafe_b64decode(inline["data"])
        elif audio := part.get("input_audio"):
            yield f"audio/{audio['format']}", base64.b64decode(audio["data"])
        elif "text" not in part:
            kind, _, data = part[part["type"]]["url"].removeprefix("data:").partition(";base64,")
            yield kind, base64.b64decode(data)


@both
def test_media(server, service, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 255, (4, 16, 16, 3), dtype=np.uint8)
    (video := tmp_path / "clip.bin").write_bytes(packed(read_video(pixels))[0])
    Image.fromarray(pixels[1]).save(photo := tmp_path / "photo.jpg")
    content = [{"type": "text", "text": "Look:"}, {"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]
    case = Case([{"role": "user", "content": content}], image=[pixels[0], photo], audio=([0.5] * 80, 8000), video=video)
    model = server.load(service, cache=True)
    ask(model, case)
    assert ["text" in part for part in server.requests[-1].parts] == [False, False, True, False, True, False]
    kinds, (sound, clip, first, second) = zip(*sent_media(server.requests[-1]), strict=True)
    assert kinds == ("audio/wav", "video/mp4", "image/png", "image/jpeg")
    assert (clip, second) == (video.read_bytes(), photo.read_bytes())
    assert np.array_equal(Image.open(io.BytesIO(first)), pixels[0])
    with wave.open(io.BytesIO(sound)) as heard:
        assert (heard.getframerate(), heard.readframes(99)) == (8000, b"\x00\x40" * 80)

    assert ask(model, case).cached
    assert not ask(model, with_items(case, "video", [blanked(read_media(case, model.audio_rate)["video"][0])])).cached
    assert dict(sent_media(server.requests[-1]))["video/mp4"] != clip
    Image.fromarray(pixels[2]).save(photo)
    assert not ask(model, case).cached

    cases = [Case("Which?", image=tmp_path / "absent.png"), Case("Which?", image=photo)]
    assert list(consistency(model, cases, max_calls=99).table["status"]) == ["skipped", "ok"]


def test_a_medium_that_is_refused_or_ignored(server):
    case = Case("What is this?", image=np.zeros((4, 4, 3), np.uint8))
    server.script = in_turn(error(500, "image input is not supported - hint: you may need to provide the mmproj"))
    with pytest.raises(CaseError, match="does not take this image"):
        ask(server.load(), case)
    assert len(server.requests) == 1
    server.script = in_turn(completion("A cat."))
    with pytest.raises(CaseError, match="ignores image"):
        ask(server.load(), case)


@pytest.mark.parametrize(
    ("service", "url", "key"),
    [
        ("openai", "http://{}/v1", KEY),
        ("openai", "http://{}/v1?api-version=1&api_key=" + KEY, None),
        ("openai", "http://me:" + KEY.replace("/", "%2F") + "@{}/v1", None),
        ("anthropic", "http://{}", KEY),
        ("gemini", "http://{}", KEY),
        ("gemini", "http://{}?key=" + KEY, None),
    ],
)
def test_keys_go_to_the_server_alone(server, service, url, key, tmp_path, caplog, monkeypatch):
    def echo(request):
        text = f"{request.path} {[request.headers.get(name) for name in KEY_HEADERS]}"
        return {"0": error(500, text), "1": error(401, text), "2": Raw(text.encode())}.get(request.text[8], text)

    monkeypatch.setattr("mechdx.blackbox.address._secrets", set())
    caplog.set_level(logging.DEBUG)
    server.script = echo
    url = url.format(server.url.removeprefix("http://"))
    model = server.load(service, base_url=url, api_key=key, concurrency=1, cache=True)
    with pytest.raises(RemoteFailure) as failure:
        consistency(model, CASES[1:2])
    result = consistency(model, [CASES[n] for n in (3, 0, 4, 1, 5, 2)])
    assert result.summary["n_error"] == 3 and "[key]" in result.table["reason"][1]
    assert "[key]" in ask(model, CASES[3]).text
    result.save(tmp_path / "result")

    login = base64.b64encode(f"me:{KEY}".encode()).decode()
    files = [path.read_bytes().decode("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    shown = [repr(model), repr(result), caplog.text, "".join(traceback.format_exception(failure.value)), *files]
    assert [text for text in shown if "0123456789" in text or login in text] == []
    assert "0123456789" in str(server.requests[0]) or login in str(server.requests[0])


ORDER = """
import sys, mechdx
url, folder, first = sys.argv[1:]
def remote():
    models = [mechdx.load(name, base_url=url, cache=False) for name in ("openai:toy", "gemini:toy")]
    return [model for model in models if model.replies(["Hi"])[0][0].text.startswith("The answer")]
early = remote() if first == "api" else []
assert "torch" not in sys.modules
local = mechdx.load(folder)
assert "nnsight" in sys.modules and local.replies(["Mary and"], max_new_tokens=2)[0][0].ids
print(len([model.replies(["Again"]) for model in early + remote()]), len(local.replies(["John"], max_new_tokens=2)))
"""


@pytest.mark.parametrize(("first", "printed"), [("api", "4 1"), ("local", "2 1")])
@pytest.mark.thorough
@pytest.mark.slow
def test_a_local_and_an_api_model_share_a_process(server, folder, first, printed):
    command = [sys.executable, "-c", ORDER, server.url, folder, first]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout.strip() == printed, done.stderr


def test_retry_after_is_honoured(server):
    server.script = in_turn(Raw({}, 429, {"Retry-After": 0.3}), "Hello")
    model, began = server.load(), time.monotonic()
    assert ask(model).text == "Hello" and time.monotonic() - began >= 0.3


def test_a_run_does_not_depend_on_when_a_lack_is_found_out():
    with StandIn(lambda request: completion("Answer: 1\nConfidence: 80")) as server:
        model = mechdx.load("openai:toy", base_url=server.url, concurrency=2, cache=True)
        first, again = (mechdx.run("calibration", model, CASES, progress=False) for _ in range(2))
    assert first.table.equals(again.table) and first.table["token_confidence"].isna().all()
    assert first.about["calls"]["made"] == again.about["calls"]["cache_hits"] == 2 * len(CASES)
