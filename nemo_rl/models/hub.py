"""Fetching from the Hugging Face Hub, once for all the ranks that share a cache."""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from nemo_rl import storage
from nemo_rl.errors import UserError

_FRESH_SECONDS = 300  # for which the first rank's answer serves the others


def hub_error(label: str, error: Exception) -> UserError:
    cause = str(error).strip().partition("\n")[0].removeprefix("Got: ")
    return UserError(
        f"{label} is no folder, and the Hub did not give it ({cause:.120}). Check the name and the network, and "
        "for a gated model HF_TOKEN. With no network, download it elsewhere and name its folder."
    )


def download(repository: str, revision: str | None, patterns: Sequence[str], label: str) -> Path:
    """The folder of a snapshot that has the files which match `patterns`."""
    from huggingface_hub import constants, snapshot_download

    key = hashlib.sha256(json.dumps([constants.HF_HUB_CACHE, repository, revision, patterns]).encode()).hexdigest()
    answer = storage.cache("hub") / key
    with FileLock(answer.with_suffix(".lock")):
        with suppress(OSError, ValueError):
            folder, *names = json.loads(answer.read_bytes())
            if time.time() - answer.stat().st_mtime < _FRESH_SECONDS and set(names) <= set(os.listdir(folder)):
                return Path(folder)
        try:
            folder = snapshot_download(
                repository, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
            )
        except Exception as error:
            raise hub_error(label, error) from error
        answer.write_text(json.dumps([folder, *os.listdir(folder)]))
    return Path(folder)
