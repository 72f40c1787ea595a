"""Small stand-ins for a model's weights and gradients. Added up over all ranks, they do not depend on the sharding.

Each rank reads only the rows that it holds. Where several hold the same tensor, the pool's first rank speaks for them.
Each function waits for the device once, and not once per tensor.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from plain_rlvr.distributed.devices import is_accelerator
from plain_rlvr.storage.tensor_files import local_shard, shard_index

_ENTRIES, _LEAST_ENTRIES = 4096, 8  # of a model, and of each of its tensors
_PRIME = 2_654_435_761  # its multiples fall all over a tensor, whatever the shape
_CHUNK, _CPU_CHUNK = 2**24, 2**20


def _shards(tensors: Sequence[Tensor], pool_rank: int) -> list[tuple[int, Tensor, int]]:
    """Each tensor's number, this rank's rows of it as a matrix, and the index of the first."""
    shards = []
    for number, tensor in enumerate(tensors):
        is_sharded, shard = isinstance(tensor, DTensor), torch.atleast_1d(local_shard(tensor))
        if (is_sharded or pool_rank == 0) and shard.numel():
            shards.append((number, shard.reshape(len(shard), -1), shard_index(tensor).start if is_sharded else 0))
    return shards


def entries(tensors: Sequence[Tensor], pool_rank: int) -> Tensor:
    """A few thousand fixed entries, equally many from each tensor, with 0 for those that another rank holds."""
    count = max(_LEAST_ENTRIES, _ENTRIES // len(tensors))
    found = torch.zeros(len(tensors), count)
    if shards := _shards(tensors, pool_rank):
        facts = [[number, tensors[number].numel(), first * x.shape[1], x.numel()] for number, x, first in shards]
        numbers, sizes, starts, shard_sizes = torch.tensor(facts).T[..., None]
        places = torch.arange(1, count + 1) * _PRIME % sizes - starts  # [shard, count]
        is_here = (places >= 0) & (places < shard_sizes)
        indices = (places * is_here).to(shards[0][1].device)
        values = torch.stack([x.take(index) for (_, x, _), index in zip(shards, indices, strict=True)])
        found[numbers[:, 0]] = values.float().cpu().where(is_here, 0)
    return found.flatten()


def sum_of_squares(tensors: Sequence[Tensor], pool_rank: int) -> float:
    """This rank's part of the squared norm. Rows are summed in fp64, as one long sum in fp32 would drift."""
    norms = [shard.norm(dim=1) for _, shard, _ in _shards(tensors, pool_rank)]
    return float(torch.cat(norms).double().square().sum()) if norms else 0.0


def checksum(tensors: Sequence[Tensor], pool_rank: int) -> int:
    """This rank's part of a sum, modulo 2^64, of each fp32 entry's bits times odd numbers for its place."""
    if not (shards := _shards(tensors, pool_rank)):
        return 0
    device, longest = shards[0][1].device, max(max(first + len(x), x.shape[1]) for _, x, first in shards)
    rows, columns = (_odd_numbers(series << 40, longest, device) for series in (1, 2))
    chunk, sums = _CHUNK if is_accelerator(device) else _CPU_CHUNK, []
    for _, shard, first in shards:
        bits, width = shard.float().view(torch.int32), shard.shape[1]
        by_row = torch.cat([(block * columns[:width]).sum(1) for block in bits.split(max(1, chunk // width))])
        sums.append((by_row * rows[first : first + len(shard)]).sum())
    factors = _odd_numbers(0, len(tensors), torch.device("cpu"))[[number for number, _, _ in shards]]
    return int((torch.stack(sums).cpu() * factors).sum())


def _odd_numbers(first: int, count: int, device: torch.device) -> Tensor:
    """Numbers that look random, by integer arithmetic alone, so that they are the same on every device."""
    numbers = torch.arange(first + 1, first + count + 1, device=device)
    for factor in (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D):
        numbers = numbers * factor
        numbers = numbers ^ (numbers >> 29)
    return numbers | 1
