"""`load_dictionary`: from a folder, a release or an object to a `Dictionary`."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from mechdx.core.errors import MechdxError, first_line, suggest
from mechdx.core.validation import Count, check_option
from mechdx.engine.dictionaries.coder import Convention
from mechdx.engine.dictionaries.dictionary import Dictionary
from mechdx.engine.dictionaries.file_formats import read_folder
from mechdx.engine.dictionaries.hook_names import hook_site
from mechdx.engine.dictionaries.saelens_coder import SAELensCoder


def load_dictionary(
    source: Any,
    sae_id: str | None = None,
    *,
    site: Any = None,
    output_site: Any = None,
    centre: bool | None = None,
    k: int | None = None,
) -> Dictionary:
    """Return the dictionary that `mechdx.load_dictionary` describes."""
    check_option("sae_id", sae_id, str | None)
    check_option("centre", centre, bool | None)
    check_option("k", k, Count | None)
    if isinstance(source, Dictionary):
        if any(option is not None for option in (sae_id, site, output_site, centre, k)):
            raise MechdxError("This dictionary is loaded already. Give the options with its folder or release.")
        return source
    # SAELens draws weights before it reads them, and advises on how to load a TransformerLens model.
    with warnings.catch_warnings(), torch.inference_mode(False), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", r"\s*This SAE has non-empty model_from_pretrained_kwargs")
        sae, origin = _read(source, sae_id, k)
        if k is not None and getattr(sae.cfg, "k", None) != k:
            raise MechdxError("`k` is for a Qwen-Scope file. This dictionary's own configuration says what is active.")
        coder = SAELensCoder(sae)
    convention = _convention(sae.cfg.metadata, coder.is_transcoder, site, output_site, centre)
    if origin is None:
        return Dictionary(coder, convention, type(source).__name__)
    sites = {"site": str(convention.reads), "output_site": str(convention.writes)}
    arguments = {"source": origin, "sae_id": sae_id, **sites, "centre": convention.centre, "k": k}
    is_path = os.path.isabs(origin)
    name = Path(origin, sae_id or "").name if is_path else f"{origin}/{sae_id}"
    return Dictionary(coder, convention, name, arguments)


def _read(source: Any, sae_id: str | None, k: int | None) -> tuple[Any, str | None]:
    """Return SAELens's object, and the absolute path or the release that it came from."""
    if not isinstance(source, str | os.PathLike):
        return _copy_of(source), None
    path = Path(source).expanduser()
    if path.exists() or sae_id is None or isinstance(source, os.PathLike) or source.startswith(("/", ".", "~")):
        if not (path / (sae_id or "")).exists():
            hint = "" if sae_id else " For a published dictionary, give a release and an id, as SAELens lists them."
            raise MechdxError(f"There is no file or folder {path / (sae_id or '')}.{hint}")
        return read_folder(path / (sae_id or ""), k), os.path.abspath(path)
    return _published(source, sae_id), source


def _published(release: str, sae_id: str) -> Any:
    from sae_lens import SAE
    from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory

    releases = get_pretrained_saes_directory()
    if release not in releases and "/" not in release:
        raise MechdxError(
            f"{release!r} is no folder, and no release of SAELens.{suggest(release, releases, list_all=False)}"
        )
    try:
        return SAE.from_pretrained(release, sae_id, device="cpu", dtype="float32")
    except Exception as error:  # SAELens's, the hub's or the network's
        raise MechdxError(f"SAELens could not load {sae_id!r} of {release!r} ({first_line(error)}).") from error


def _copy_of(sae: Any) -> Any:
    """Return a user's object as it would be saved for inference. Theirs is not cast, moved or frozen."""
    from sae_lens import SAE

    if not isinstance(sae, SAE):
        raise MechdxError(f"A dictionary is a folder, a release and an id, or an SAE of SAELens; got {sae!r:.80}.")
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        getattr(sae, "save_inference_model", sae.save_model)(folder)
        return read_folder(Path(folder), None)


def _convention(metadata: Any, is_transcoder: bool, site: Any, output_site: Any, centre: bool | None) -> Convention:
    """Return what a dictionary was trained on: as the user says, or else as its configuration does."""
    hook = metadata.hook_name or metadata.hf_hook_name
    if site is None and not hook:
        raise MechdxError("The dictionary does not say what it reads. Give that as `site`, such as 'resid_post.8'.")
    reads = hook_site(hook, metadata.hook_head_index) if site is None else hook_site(site)
    written = output_site or metadata.hook_name_out or metadata.hf_hook_name_out
    writes = hook_site(written) if written else reads
    if is_transcoder and not written:
        raise MechdxError("The transcoder does not say what it writes. Give `output_site`, such as 'mlp_out.8'.")
    if not is_transcoder and output_site is not None and writes != reads:
        raise MechdxError("`output_site` is for a transcoder. An autoencoder writes the site that it reads.")
    if centre is None:
        centre = bool((metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights"))
    return Convention(reads, writes if is_transcoder else reads, centre, metadata.prepend_bos, metadata.model_name)
