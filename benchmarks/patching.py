"""Exact patching against TransformerLens and against a loop with hooks: python -m benchmarks.patching

Both sides start from text (and a photo) with a loaded, warmed-up model, and end with every case's score at every
site. For mechdx that is `mechdx.run`, from cases to `Result`, on a model that has passed its check.
"""

import argparse
import os
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

import mechdx
from mechdx import Case
from mechdx.readers.media import blanked

NAMES = [("Mary", "John"), ("Tom", "James"), ("Dan", "Sid"), ("Martin", "Amy")]
QUESTION = "Is there a stop sign in this picture?"


@dataclass
class Row:
    work: str
    peer: str
    target: float
    ours: Callable[[], np.ndarray]
    theirs: Callable[[], np.ndarray]
    warm_up: Callable[[], object]


def ioi(clean_start: str, corrupted_start: str) -> list[Case]:
    text = "{} {} and {} went to the store, {} gave a drink to".format
    return [
        Case(text(clean_start, x, y, subject), other, subject, text(corrupted_start, x, y, other))
        for x, y in NAMES
        for subject, other in ((y, x), (x, y))
    ]


def trace(model: mechdx.Model, cases: list[Case], spans: list[str] | None = None, **options: Any) -> np.ndarray:
    result = mechdx.run("causal_trace", model, cases, progress=False, **options)
    failed = [str(check) for check in result.checks if not check.passed]
    if failed or result.summary["n_ok"] < len(cases):
        print("Note:", *failed, *result.caveats, sep="\n  ", file=sys.stderr)
    patched = result.arrays["patched"]
    return (patched if spans is None else patched.sel(span=spans)).values


def lens_sweep(lens: Any, sweep: Callable[..., Any], hook: str, cases: list[Case]) -> np.ndarray:
    clean, corrupted = (
        lens.to_tokens([getattr(case, side) for case in cases], prepend_bos=False) for side in ("prompt", "corrupted")
    )
    answers = [[lens.to_single_token(f" {name}") for name in (case.expected, case.foil)] for case in cases]
    columns = torch.tensor(answers, device=clean.device)
    margins = []

    def metric(logits: torch.Tensor) -> torch.Tensor:
        right, wrong = logits[:, -1].float().gather(1, columns).T
        margins.append(right - wrong)
        return margins[-1].mean()

    _, cache = lens.run_with_cache(clean, names_filter=lambda name: name.endswith(hook))
    means = sweep(lens, corrupted, cache, metric)
    return torch.stack(margins, dim=1).reshape(len(cases), *means.shape).cpu().numpy()


def text_rows(args: argparse.Namespace) -> Iterator[Row]:
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    patching.tqdm = lambda steps: steps
    model = mechdx.load(args.gpt2, device=args.device, dtype=args.dtype)
    lens = TransformerBridge.boot_transformers(args.gpt2, device=args.device, dtype=getattr(torch, args.dtype)).eval()
    sweeps = [
        ("every head", "head", "get_act_patch_attn_head_out_all_pos", "hook_z"),
        ("layer x position", "resid_pre", "get_act_patch_resid_pre", "hook_resid_pre"),
    ]
    for label, cases, targets in (
        ("IOI", ioi("<|endoftext|>When", "<|endoftext|>When"), (8, 22)),
        ("no shared prefix", ioi("When", "After"), (3, 5)),
    ):
        for (work, component, function, hook), target in zip(sweeps, targets, strict=True):
            yield Row(
                f"GPT-2, {label}, {work}",
                f"TransformerLens `{function}`",
                target,
                partial(trace, model, cases, component=component),
                partial(lens_sweep, lens, getattr(patching, function), hook, cases),
                partial(lens, [case.prompt for case in cases]),
            )


def hook_loop(model: Any, processor: Any, photo: Image.Image, once: bool = False) -> np.ndarray:
    """Restore the image, the question and the last token at each layer, with one whole forward each."""
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([message], add_generation_prompt=True)
    clean, gray = (
        processor(text=text, images=[image], return_tensors="pt").to(model.device, model.dtype)
        for image in (photo, blanked(photo))
    )
    encode = partial(processor.tokenizer.encode, add_special_tokens=False)
    ids, question = clean["input_ids"][0].tolist(), encode(QUESTION)
    start = next(i for i in range(len(ids)) if ids[i : i + len(question)] == question)
    spans = [clean["input_ids"][0] == model.config.image_token_id, slice(start, start + len(question)), -1]
    (yes,), (no,) = encode(" Yes"), encode(" No")
    run = partial(model, use_cache=False, logits_to_keep=1)
    stored = run(**clean, output_hidden_states=True).hidden_states

    def restore(layer: int, span: Any, module: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        hidden = inputs[0].clone()
        hidden[0, span] = stored[layer][0, span]
        return hidden, *inputs[1:]

    scores = []
    for layer, module in enumerate(model.model.text_model.layers[: 1 if once else None]):
        for span in spans:
            with module.register_forward_pre_hook(partial(restore, layer, span)):
                logits = run(**gray).logits[0, -1].float()
            scores.append(float(logits[yes] - logits[no]))
    return np.reshape(scores, (1, -1, len(spans)))


def drawn_photo() -> Image.Image:
    image = Image.new("RGB", (640, 480), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((310, 300, 330, 480), "gray")
    draw.regular_polygon((320, 190, 150), 8, fill="red", outline="white", width=8)
    draw.text((320, 190), "STOP", "white", anchor="mm", font_size=90)
    return image


def image_rows(args: argparse.Namespace) -> Iterator[Row]:
    processor = transformers.AutoProcessor.from_pretrained(args.smolvlm, do_image_splitting=False)
    plain = transformers.AutoModelForImageTextToText.from_pretrained(args.smolvlm, dtype=args.dtype).to(args.device)
    model = mechdx.load(args.smolvlm, tokenizer=processor, device=args.device, dtype=args.dtype)
    photo = Image.open(args.photo).convert("RGB") if args.photo else drawn_photo()
    case = Case(QUESTION, "Yes", "No", image=photo, spans={"question": QUESTION})
    yield Row(
        "SmolVLM-256M, image / question / last token, 30 layers",
        "a plain loop with hooks",
        12,
        partial(trace, model, [case], ["image", "question", "last"]),
        partial(hook_loop, plain, processor, photo),
        partial(hook_loop, plain, processor, photo, once=True),
    )


def timed(work: Callable[[], np.ndarray]) -> tuple[float, np.ndarray]:
    """The work ends in an array on the CPU, so the clock has waited for the device."""
    start = time.perf_counter()
    values = work()
    return time.perf_counter() - start, values


def hardware(device: str, dtype: str) -> str:
    name = torch.cuda.get_device_name() if device.startswith("cuda") else platform.machine()
    libraries = ", ".join(f"{n} {version(n)}" for n in ("torch", "transformers", "nnsight", "transformer_lens"))
    return f"{name}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, {dtype}; {libraries}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["text", "image"])
    parser.add_argument("--rounds", type=int, default=1, help="the sides take turns; medians are reported")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--photo", help="a picture file; by default one is drawn")
    parser.add_argument("--gpt2", default="openai-community/gpt2")
    parser.add_argument("--smolvlm", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)

    print(hardware(args.device, args.dtype) + "\n")
    print("| Work | Against | Peer | mechdx | Speed-up | Target | Largest difference |")
    print("|---|---|---|---|---|---|---|")
    unequal = False
    for kind, rows in (("text", text_rows), ("image", image_rows)):
        for row in rows(args) if args.only in (None, kind) else ():
            row.warm_up()
            row.ours()  # runs the native-logit check
            rounds = [(timed(row.theirs), timed(row.ours)) for _ in range(args.rounds)]
            theirs, ours = (statistics.median(pair[side][0] for pair in rounds) for side in (0, 1))
            ratios = [a[0] / b[0] for a, b in rounds]
            spread = f" ({min(ratios):.1f} to {max(ratios):.1f})" if ratios[1:] else ""
            gap = max(float(np.abs(a[1] - b[1]).max()) for a, b in rounds)
            unequal |= args.dtype == "float32" and not gap <= 1e-3
            print(
                f"| {row.work} | {row.peer} | {theirs:.2f} s | {ours:.2f} s | **{theirs / ours:.1f}x**{spread} "
                f"| {row.target}x | {gap:.0e} |",
                flush=True,
            )
    if unequal:
        sys.exit("The two sides differ by more than 1e-3.")


if __name__ == "__main__":
    main()
