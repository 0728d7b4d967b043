"""Writes the tables of analyzers and models in docs/ from the registries: python -m tools.tables [--check]"""

import sys
from dataclasses import fields
from pathlib import Path

import mechdx

DOCS = Path(__file__).parents[1] / "docs"
NOTICE = "<!-- Written by `python -m tools.tables`. -->"


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def analyzers() -> str:
    parts = ["# Analyzers", NOTICE]
    for analyzer in mechdx.list_analyzers():
        about = {
            "Needs": ", ".join(sorted(analyzer.requires)),
            "Takes": ", ".join(sorted(analyzer.applies_to_modalities)),
            "Options": ", ".join(f"`{option.name}`" for option in fields(analyzer)),
            "Paper": analyzer.paper,
        }
        parts += [
            f"## `{analyzer.key}`",
            f"{analyzer.question} The evidence is {analyzer.evidence}.",
            "\n".join(f"- {name}: {value}" for name, value in about.items() if value),
            table(["Signal", "Meaning"], [[f"`{signal.name}`", signal.meaning] for signal in analyzer.signals]),
        ]
    return "\n\n".join(parts) + "\n"


def models() -> str:
    rows = [
        [
            f"`{s.key}`",
            f"`{s.repo}`",
            s.family,
            ", ".join(s.modalities),
            ", ".join(s.traits),
            s.runs,
            "off" if s.thinking is False else "",
        ]
        for s in mechdx.list_specs()
    ]
    introduction = (
        "`mechdx.load` takes these keys, and `mechdx.list_specs()` lists them. None of these checkpoints has been "
        "downloaded or run, and their ids are unconfirmed; each family that transformers has a class for is tested "
        "as a tiny random model. `api` and `endpoint` entries are [API models](api-models.md): all but Gemini's need "
        "`base_url`. `remote code` needs `trust_remote_code=True`. The trait `jax` is only recorded: there is no JAX "
        "backend."
    )
    header = ["Key", "Repository or API name", "Family", "Modalities", "Traits", "Runs", "Thinking"]
    return "\n\n".join(["# Model registry", NOTICE, introduction, table(header, rows)]) + "\n"


def main() -> None:
    for name, text in (("analyzers.md", analyzers()), ("model-registry.md", models())):
        if "--check" not in sys.argv:
            (DOCS / name).write_text(text)
        elif not (DOCS / name).is_file() or (DOCS / name).read_text() != text:
            sys.exit(f"docs/{name} is out of date. Run: python -m tools.tables")


if __name__ == "__main__":
    main()
