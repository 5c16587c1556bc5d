"""The CPU's own matmuls and collectives, against PyTorch's."""

import subprocess
import sys

import commands
import pytest
import torch

from nemo_rl.engine.kernels.cpu import onednn
from nemo_rl.engine.parallel import gloo


@pytest.mark.parametrize("rows", [1, 8, 9, 16, 27, 40, 64, 65])
def test_a_large_linear_on_any_number_of_rows(rows):
    torch.manual_seed(rows)
    x, weight = torch.randn(rows, 256), torch.randn(520, 256) / 16
    torch.testing.assert_close(onednn.linear(x, weight), (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("rows", [1, 2, 37])
@pytest.mark.parametrize("part", [256, 9000, 1 << 21])
def test_a_large_weights_gradient_is_added_in_parts(rows, part, monkeypatch):
    monkeypatch.setattr(onednn, "_PART", part)
    torch.manual_seed(rows)
    total, grad, x = torch.randn(520, 256), torch.randn(rows, 520), torch.randn(rows, 256)
    want = total.double() + grad.double().T @ x.double()
    onednn.add_matmul(total, grad.T, x)
    torch.testing.assert_close(total, want.float())


_SHAPES = """
import torch
from nemo_rl.engine.kernels.cpu.onednn import linear
weight, peaks = torch.zeros(512, 256), []
for rows in range(700, 100, -1):
    linear(torch.zeros(rows, 256), weight)
    peaks.append(int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]))
print(peaks[-1] - peaks[100])
"""


def test_memory_does_not_grow_with_the_lengths_seen():
    assert int(subprocess.check_output([sys.executable, "-c", _SHAPES])) < 20 << 10  # KiB


_COLLECTIVES = """
import torch, torch.distributed as dist
from importlib.util import module_from_spec, spec_from_file_location
import sys
spec = spec_from_file_location("gloo", sys.argv[1])  # alone, so that no rank waits for Megatron's import
spec.loader.exec_module(gloo := module_from_spec(spec))
dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=int(sys.argv[3]), world_size=3)
gloo._PIECE = 12
for group in (dist.new_group([0]), dist.new_group([0, 2]), dist.group.WORLD):
    for length in (1, 4, 12, 29) if dist.get_rank(group) >= 0 else ():
        size, rank = group.size(), group.rank()
        every = torch.randn(size, size, length, generator=torch.Generator().manual_seed(length))
        summed = every[rank, 0].clone()
        gloo.all_reduce(summed, group=group)
        torch.testing.assert_close(summed, every[:, 0].sum(0))
        copies = [torch.empty_like(summed) for _ in range(size)]
        dist.all_gather(copies, summed, group)
        assert all(torch.equal(copy, summed) for copy in copies)
        buffer = every[rank].clone()  # in place, as Megatron calls them
        gloo.reduce_scatter(buffer[rank], buffer.view(-1), group=group)
        gloo.all_gather(buffer.view(-1), buffer[rank], group)
        torch.testing.assert_close(buffer, every.sum(0))
dist.barrier()
dist.destroy_process_group()
"""


def test_point_to_point_collectives_give_the_sums_in_any_number_of_pieces(tmp_path):
    command, log = [sys.executable, "-c", _COLLECTIVES, gloo.__file__, tmp_path / "store"], tmp_path / "log"
    ranks = [commands.start([*command, str(rank)], log) for rank in range(3)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0] * 3, log.read_text()
    finally:
        for rank in ranks:
            rank.kill()
