"""Exporting a checkpoint to a Hugging Face folder, which appears whole or not at all."""

import json
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from nemo_rl import storage
from nemo_rl.errors import UserError
from nemo_rl.models.checkpoint import Checkpoint
from nemo_rl.models.export_contents import ExportContents, ExportOptions
from nemo_rl.models.pretrained import EXPORT_FILE, PretrainedModel
from nemo_rl.models.tensors import name_files
from nemo_rl.settings import Location, Settings

_WEIGHTS_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


class _Base(Settings):
    path: Location | None = None  # where the base model is now, if it has moved


class ExportSettings(ExportOptions):
    checkpoint: Location
    output: Location
    model: _Base = _Base()


def export(
    checkpoint: Checkpoint,
    find_base: Callable[[], PretrainedModel],
    folder: Path,
    options: ExportOptions,
    spread: storage.Spread = map,
    writers: int = 1,
) -> str:
    """Gives the rest of a sentence that says it was exported. The base model is looked for only if it is needed.

    With a `spread` over so many `writers`, every rank calls it, and each writes some of the weights.
    """
    staged, made = storage.scratch(folder), ExportContents(checkpoint, find_base, options, spread)
    if not (options.merged or made.adapter):
        raise UserError(f"{checkpoint.folder} was not trained with LoRA, so it has no adapter")

    def phase(work: Callable[[int], Any], ranks: int = 1) -> list[Any]:
        def guarded(rank: int) -> Any:
            try:
                return work(rank)
            except (OSError, SafetensorError) as error:
                raise UserError(f"cannot write {folder}: {error}. The checkpoint is whole.") from error

        return list(spread(guarded, range(ranks)))

    def begin(_: int) -> None:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)
        made.write_description(staged)

    def publish(_: int) -> None:
        if options.merged:
            name_files({name: staged / file for own in homes for name, file in own.items()}, staged)
        if folder.exists():
            _replace_files(staged, folder)
        else:
            storage.publish(folder)

    try:
        phase(begin)
        parts = made.divided(writers) if options.merged else []
        homes = phase(lambda rank: made.write_weights(parts[rank], staged, rank), len(parts))
        phase(publish)
    except UserError:
        phase(lambda _: shutil.rmtree(staged, ignore_errors=True))
        raise
    return made.remark


def _replace_files(staged: Path, folder: Path) -> None:
    """Renew an earlier export, and leave alone what the user has added. Until its last file is in, it does not load."""
    last = ["config.json", EXPORT_FILE]
    weights = [path.name for path in folder.iterdir() if _WEIGHTS_FILE.fullmatch(path.name)]
    for name in [*reversed(last), *weights]:
        (folder / name).unlink(missing_ok=True)
    names = [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
    for name in [*(name for name in names if name not in last), *last]:
        (folder / name).parent.mkdir(exist_ok=True)
        storage.sync(staged / name)
        (staged / name).replace(folder / name)
        storage.sync(folder)


def export_to(checkpoint: Checkpoint, base_path: Callable[[], str], settings: ExportSettings) -> str:
    """Export any checkpoint to a new folder."""
    if (folder := Path(settings.output).expanduser()).exists():
        raise UserError(f"output={folder} already exists")
    steers = "q_head" in checkpoint.head_settings
    if settings.algorithm and not steers:
        raise UserError(f"algorithm.beta and algorithm.kl_budget are for ILQL, which did not train {checkpoint.folder}")
    checkpoint.verify()

    def revision() -> str | None:
        return checkpoint.model.revision if base_path() == checkpoint.model.path else None

    return export(
        checkpoint,
        lambda: PretrainedModel(base_path(), checkpoint.model.chat_template, unsteered=steers, revision=revision()),
        folder,
        settings,
    )


def exported_step(folder: Path) -> int | None:
    with suppress(OSError, ValueError, KeyError):
        return json.loads((folder / EXPORT_FILE).read_bytes())["step"]
    return None
