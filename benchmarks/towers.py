"""What the decoder's shortcuts save in a trace of SmolVLM's tower: python -m benchmarks.towers"""

import time
from unittest import mock

from transformers import AutoProcessor

import mechdx
from benchmarks.pictures import drawn_photo

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
INSTRUCTIONS = "Look at the photo with care, and answer the question about it in one word. " * 24


def cpu_seconds(model, case):
    start = time.process_time()
    result = mechdx.run("causal_trace", model, [case], stack="vision", layers=[6], grid=2, progress=False)
    assert result.summary["n_ok"] and all(check.passed for check in result.checks), result
    return time.process_time() - start


def compare(model):
    for before in ("", INSTRUCTIONS):
        parts = [{"type": "text", "text": before}, {"type": "image"}, {"type": "text", "text": "Is there a stop sign?"}]
        case = mechdx.Case([{"role": "user", "content": parts}], "Yes", "No", image=drawn_photo())
        tower = model.stack("vision")
        encoded = tower.encoder.encode_case(case)
        tower.checks.of(encoded, ["resid_pre", "sweep:resid_pre"])
        tower.encoder.places(encoded)
        with_them = cpu_seconds(model, case)
        with mock.patch("mechdx.engine.worker.sweep.run.OF_ITS_DECODER", ()):
            without = cpu_seconds(model, case)
        n_before = encoded.final.media["image"][0]
        print(f"{n_before} tokens before the picture: {with_them:.1f} CPU seconds with them, {without:.1f} without")


if __name__ == "__main__":
    compare(mechdx.load(SMOLVLM, tokenizer=AutoProcessor.from_pretrained(SMOLVLM, do_image_splitting=False)))
