"""DDP, FSDP2 and tensor parallelism in two real processes, against what one process computes."""

import copy
import importlib.util
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fastdrop
from fastdrop import functional
from fastdrop.ops import drop_path


def network():
    torch.manual_seed(0)
    return fastdrop.Sequential(
        fastdrop.DropoutConv1d(2, 4, 3, p=0.2),
        nn.Flatten(),
        nn.Linear(12, 8),
        nn.GELU(),
        nn.Dropout(0.3),
        nn.Linear(8, 8),
        fastdrop.LinearDropout(8, 4, p=0.2),
    ).double()


def loss(model, rank, step):
    torch.manual_seed(10 * step + rank)
    return model(torch.randn(6, 2, 5, dtype=torch.float64)).square().mean()


def train(model, ranks):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        (sum(loss(model, rank, step) for rank in ranks) / len(ranks)).backward()
        optimizer.step()
    return [whole(parameter) for parameter in model.parameters()]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def data_parallel(rank, mesh):
    with fastdrop.use_backend("reference"):
        expected = train(network(), [0, 1])
    torch.testing.assert_close(train(nn.parallel.DistributedDataParallel(network()), [rank]), expected)
    for children in ((), (0, 5, 6)):
        model = network()
        for index in children:
            fully_shard(model[index], mesh=mesh)
        torch.testing.assert_close(train(fully_shard(model, mesh=mesh), [rank]), expected)


def skipping_blocks(rank, mesh):
    """With no `find_unused_parameters`, also where a rank keeps no sample."""

    def blocks(p):
        torch.manual_seed(0)
        if not importlib.util.find_spec("timm"):
            return nn.Sequential(*[fastdrop.ResidualDropPath(nn.Linear(5, 5), p) for _ in range(2)]).double()
        block = importlib.import_module("timm.models.vision_transformer").Block
        return fastdrop.convert(nn.Sequential(*[block(5, 1, init_values=1.0, drop_path=p) for _ in range(2)])).double()

    for p in (0.4, 1.0):
        expected, sharded = train(blocks(p), [0, 1]), blocks(p)
        torch.testing.assert_close(train(nn.parallel.DistributedDataParallel(blocks(p)), [rank]), expected)
        for part in (*sharded, sharded):
            fully_shard(part, mesh=mesh)
        with mock.patch.object(drop_path, "split", wraps=drop_path.split) as split:
            torch.testing.assert_close(train(sharded, [rank]), expected)
        assert split.call_count >= 3 * len(sharded)


def tensor_parallel(rank, mesh):
    """Each rank drops its own half of the hidden features, and the oracle joins the two masks."""
    torch.manual_seed(0)
    stock = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 8)).double()
    x = torch.randn(5, 8, dtype=torch.float64)
    model = parallelize_module(
        fastdrop.Sequential(*copy.deepcopy(stock)), mesh, {"0": ColwiseParallel(), "3": RowwiseParallel()}
    )
    keys = [fastdrop.new_key("cpu", torch.Generator().manual_seed(seed)) for seed in (0, 1)]
    keep = torch.cat([fastdrop.keep_mask(torch.empty(5, 8), 0.5, key) for key in keys], 1)
    expected = stock[3](stock[:2](x) * keep * 2)
    torch.manual_seed(rank)
    out = model(x)
    torch.testing.assert_close(out + 0, expected)
    grads = [torch.autograd.grad(y.sin().sum(), list(m.parameters())) for y, m in ((out, model), (expected, stock))]
    torch.testing.assert_close([whole(grad) for grad in grads[0]], list(grads[1]))


def dtensors(rank, mesh):
    """They get torch's own dropout, so one seed gives both the same mask."""
    torch.manual_seed(0)
    weight = distribute_tensor(torch.randn(6, 8), mesh, [Replicate()]).requires_grad_()
    for placement in (Shard(0), Shard(1), Replicate()):
        x = distribute_tensor(torch.randn(2, 4, 8), mesh, [placement]).requires_grad_()
        pairs = (
            (fastdrop.Dropout(), nn.Dropout()),
            (lambda x: functional.dropout_linear(x, weight), lambda x: F.linear(F.dropout(x), weight)),
            (lambda x: functional.linear_dropout(x, weight), lambda x: F.dropout(F.linear(x, weight))),
        )
        # torch 2.11 has no Linear for an input that is sharded in the middle.
        for ours, theirs in pairs[:1] if placement == Shard(1) else pairs:
            results = []
            for function in (ours, theirs):
                torch.manual_seed(1)
                out = function(x)
                results.append([whole(out), whole(torch.autograd.grad(out.sin().sum(), x)[0])])
            torch.testing.assert_close(*results)


def gathered_input(rank, mesh):
    """A contrastive loss sends an activation off while a head's backward still needs it."""
    head, found = fastdrop.convert(nn.Sequential(nn.Dropout(), nn.Linear(2048, 10))), []
    x = torch.full((16, 2048), rank + 1.0, requires_grad=True)
    for gathers in (False, True):
        torch.manual_seed(1)
        h = x * 1
        out = head(h)
        if gathers:
            bank = [torch.empty_like(h) for _ in range(2)]
            work = dist.all_gather(bank, h.detach(), async_op=True)
            values = h.detach().numpy()
            work.wait()
            assert [part.unique().item() for part in bank] == [1, 2]
            values.fill(0)
        found.append(torch.autograd.grad(out.sum(), head[1].weight))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def comparing(rank, mesh):
    """The ranks take the same steps though one is slower, and training then goes on as if they had not."""

    def step(model):
        time.sleep(0.002 * rank)
        loss(model, rank, 7).backward()

    def sharded(model):
        return fully_shard(model, mesh=mesh)

    for wrap in (nn.parallel.DistributedDataParallel, sharded):
        models = [wrap(nn.Sequential(*network())) for _ in range(2)]
        assert fastdrop.compare(models[0], step, rounds=2).results["fastdrop"].calls
        torch.testing.assert_close(train(models[0], [rank]), train(models[1], [rank]), rtol=0, atol=0)


def run_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    for check in (data_parallel, skipping_blocks, tensor_parallel, dtensors, gathered_input, comparing):
        check(rank, mesh)
    store.with_name(f"passed{rank}").touch()
    dist.destroy_process_group()


@pytest.mark.slow
@pytest.mark.torch_version
def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
    assert len(list(tmp_path.glob("passed*"))) == 2
