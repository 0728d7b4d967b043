"""The tuned lens against the logit lens on GPT-2, with the default fit: python -m benchmarks.tuned_lens"""

import argparse
import sys
import tempfile
import time

import mechdx
from benchmarks.timing import hardware
from benchmarks.workloads import ioi


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--translators", help="a new .safetensors file to keep the fit in")
    args = parser.parse_args()

    model, start = mechdx.load(args.model, device=args.device, dtype="float32"), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        result = mechdx.run("tuned_lens", model, ioi("When", "When"), translators=args.translators or folder)
    fit = result.summary["fit"]

    print(hardware(args.device, "float32") + "\n")
    print(f"{time.perf_counter() - start:.0f} s; {fit['n_tokens']} tokens trained on, {fit['n_held_out']} held out\n")
    rows = {"Layers passed": range(model.n_layers), "Logit lens": fit["plain_kl"], "Tuned lens": fit["tuned_kl"]}
    for index, (name, values) in enumerate({**rows, "Steps kept": fit["steps_kept"]}.items()):
        print(f"| {name} | {' | '.join(f'{value:.3g}' for value in values)} |")
        if not index:
            print("|---" * (1 + model.n_layers) + "|")
    if not all(tuned < plain for tuned, plain in zip(fit["tuned_kl"], fit["plain_kl"], strict=True)):
        sys.exit("The tuned lens is not closer to the output at every layer.")


if __name__ == "__main__":
    main()
