"""A step's throughput and peak memory."""

import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import tiny
from plain_rlvr.distributed import devices

pytestmark = pytest.mark.usefixtures("in_files")


def test_throughput_divides_the_steps_tokens_by_its_seconds(tmp_path, capsys):
    with tiny.recording() as record:
        metrics = tiny.train("dapo", tmp_path, "--eval-every 1")[1:]
    printed = re.findall(r"([\d,]+) tokens/s per device", capsys.readouterr().out)
    assert any(row["tokens/discarded"] for row in metrics)
    for row, batch, shown in zip(metrics, record["batches"], printed, strict=True):
        trained = sum(len(response.ids) for response in batch.responses)
        assert row["throughput/update"] * row["time/update"] == pytest.approx(trained)
        assert row["throughput/sample"] * row["time/sample"] == pytest.approx(trained + row["tokens/discarded"])
        assert int(shown.replace(",", "")) == round(row["throughput/sample"])
        assert row["time/sync"] + row["time/score"] < row["time/sample"] and row["memory/peak_gb"] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_on_a_cpu_is_the_kernels():
    kib = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    # It is larger only if this process was forked from a larger one.
    assert 0.95 < devices.take_peak_gb(torch.device("cpu")) / (kib / 2**20) < 4


def test_the_peak_on_a_gpu_leaves_out_what_a_sleeping_engine_has_freed():
    """Tensors peaked at 30 GiB and 35 are reserved. torch still counts the engine's 60, and never CUDA's own 2."""
    counts = {"max_memory_allocated": 30 + 60, "memory_reserved": 35 + 60}
    calls = {name: mock.Mock(return_value=size * 2**30) for name, size in counts.items()}
    calls |= {"mem_get_info": lambda: ((80 - 35 - 2) * 2**30, 80 * 2**30), "reset_peak_memory_stats": mock.Mock()}
    with mock.patch.multiple(torch.cuda, **calls):
        assert devices.take_peak_gb(torch.device("cuda")) == 32
    calls["reset_peak_memory_stats"].assert_called_once()
