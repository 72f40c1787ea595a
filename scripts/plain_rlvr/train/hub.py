"""What one rank fetches for the others: the Hub's files, to stay within its rate limit, and a function's rows."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from plain_rlvr.data import functions, sources
from plain_rlvr.data.files import Source
from plain_rlvr.distributed.ranks import Ranks
from plain_rlvr.model import model_files


@contextmanager
def rows_from_first_rank(ranks: Ranks, flags: dict[str, str]) -> Iterator[None]:
    """Call each row function on rank 0 alone, as it may give other rows each time. `flags` has each source's flag."""
    rows = {}
    for name, flag in flags.items():
        if ranks.rank == 0 and sources.is_function(name):
            rows[name] = functions.json_lines(Source(name, flag))
    functions.shared = ranks.gather(rows)[0]
    try:
        yield
    finally:
        functions.shared = {}


def pin_commits(ranks: Ranks, models: dict[str, str]) -> dict[str, str]:
    """Replace each Hub id among the values by `ID@COMMIT`. Rank 0 asks the Hub, so that all ranks read one commit."""
    commits = {}
    for name, model in models.items():
        if ranks.rank == 0 and (commit := _with_commit(model)):
            commits[name] = commit
    return models | ranks.gather(commits)[0]


def _with_commit(model: str) -> str | None:
    files = model_files.locate(model)
    if not (files.updates or files.options["revision"] or Path(files.folder).exists()):
        with suppress(OSError, ValueError, TypeError):  # reading its config will say what is wrong
            return f"{files.base}@{files.local_folder().name}"
    return None


@contextmanager
def one_rank_first(ranks: Ranks, models: list[str], data: list[str]) -> Iterator[None]:
    """Run the block on each node's first rank, which downloads the weights, and then on the others, offline."""
    remote = {}
    for name in models:
        # For each base model the critic's entry wins, because it does not require an LM head. Each model is checked
        # again when it loads.
        for role in ("policy", "critic"):
            files = model_files.locate(name, role)
            if not Path(files.base).expanduser().is_dir():
                remote[files.base] = files
    if ranks.world_size == 1 or not (remote or any(map(sources.is_on_hub, data))):
        yield
        return
    first_of_node = ranks.rank - int(os.getenv("LOCAL_RANK", 0))
    if ranks.rank == first_of_node:
        yield
        downloaded = {name: _download(files) for name, files in remote.items()}
        model_files.snapshots.update(ranks.gather(downloaded)[ranks.rank])
        return
    model_files.snapshots.update(ranks.gather({})[first_of_node])
    import datasets

    was_offline, datasets.config.HF_HUB_OFFLINE = datasets.config.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _download(files: model_files.ModelFiles) -> str:
    """Download a model, and return its folder in the Hub's cache."""
    model_files.map_weights(files)
    return str(files.local_folder())
