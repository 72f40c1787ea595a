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
    """A function may give other rows each time, so only one rank calls it. `flags` has the flag of each source."""
    names = filter(sources.is_function, flags) if ranks.rank == 0 else ()
    functions.shared = ranks.gather({name: functions.json_lines(Source(name, flags[name])) for name in names})[0]
    try:
        yield
    finally:
        functions.shared = {}


def pin_commits(ranks: Ranks, models: dict[str, str]) -> dict[str, str]:
    """Replace each Hub id among the values by `ID@COMMIT`. Rank 0 asks the Hub, so that all ranks read one commit."""
    commits = {}
    for name, model in models.items() if ranks.rank == 0 else ():
        files = model_files.locate(model)
        if not (files.updates or files.options["revision"] or Path(files.folder).exists()):
            with suppress(OSError, ValueError, TypeError):  # reading its config will say what is wrong
                commits[name] = f"{files.base}@{files.local_folder().name}"
    return models | ranks.gather(commits)[0]


@contextmanager
def one_rank_first(ranks: Ranks, models: list[str], data: list[str]) -> Iterator[None]:
    """Each node's first rank runs the block and downloads the weights. Then the others run it, from local files."""
    # The critic's record is kept. It asks the least of the files, and each model is checked again when it loads.
    located = [model_files.locate(name, role) for name in models for role in ("policy", "critic")]
    remote = {files.base: files for files in located if not Path(files.base).expanduser().is_dir()}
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
    """The folder in the Hub's cache that holds a model's files."""
    model_files.map_weights(files)
    return str(files.local_folder())
