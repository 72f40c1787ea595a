"""Tiny models and data, and an environment in which nothing leaves the machine."""

import os

os.environ.update(
    HF_HUB_OFFLINE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    VLLM_NO_USAGE_STATS="1",
    OMP_NUM_THREADS="1",
)

import pytest  # noqa: E402


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """A folder with the tiny task of `tiny.write_task`."""
    import tiny

    return tiny.write_task(tmp_path_factory.mktemp("files"))


@pytest.fixture
def in_files(files, monkeypatch):
    """Work in that folder, where `tiny.FLAGS` finds its files."""
    monkeypatch.chdir(files)
