"""An in-place activation fuses with its dropout only where nobody can see the tensor that it would write."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from model_zoo import Case, P, details, step
from oracle import Masked, kept_bytes
from torch import nn

import fastdrop
from fastdrop import sequential
from fastdrop.conversion import FunctionalDropout, _table, add_rule, chain
from fastdrop.conversion._proof import Mismatch, prove


class WideBlock(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.bn1, self.relu1, self.conv1 = nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, padding=1)
        self.bn2, self.relu2, self.conv2 = nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Conv2d(8, 8, 3, padding=1)
        self.p = p

    def forward(self, input):
        out = self.relu2(self.bn2(self.conv1(self.relu1(self.bn1(input)))))
        if self.p > 0:
            out = F.dropout(out, p=self.p, training=self.training)
        return input + self.conv2(out)


class FunctionalBlock(WideBlock):
    def forward(self, input):
        out = self.conv1(F.relu(self.bn1(input), inplace=True))
        return input + self.conv2(F.dropout(F.relu(self.bn2(out), inplace=True), self.p, self.training))


def wide_block(self, input):
    if not self.p > 0:
        return NotImplemented
    steps = self.bn1, self.relu1, self.conv1, self.bn2, self.relu2, FunctionalDropout(self.p), self.conv2
    return chain(input, *steps, residual=input)


def functional_block(self, input):
    steps = self.bn1, F.relu_, self.conv1, self.bn2, F.relu_, FunctionalDropout(self.p), self.conv2
    return chain(input, *steps, residual=input)


def stack(p):
    return nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Dropout(p), nn.Conv2d(8, 8, 3, padding=1))


@pytest.fixture(params=[WideBlock, FunctionalBlock, stack])
def make(request, monkeypatch):
    monkeypatch.setattr(_table, "RULES", [])
    add_rule(WideBlock, wide_block)
    add_rule(FunctionalBlock, functional_block)
    return request.param


def images(**options):
    return torch.randn(4, 8, 6, 6, **options)


def masked(input, p, training, inplace=False):
    return Masked(p, fastdrop.new_key(input.device), ())(input)


@pytest.mark.torch_version
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("compiled", [False, True])
def test_block_equals_stock(make, layout, compiled, monkeypatch, fresh_compiler):
    model, x = make(P).double(), images(dtype=torch.float64).to(memory_format=layout)
    stock = copy.deepcopy(model)
    with monkeypatch.context() as patch:
        patch.setattr(F, "dropout", masked)
        expected = step(Case(stock, {"input": x}))
    fastdrop.convert(model)
    assert re.fullmatch("with (ReLU|relu_), Conv2d", *details(model).values())
    wrap = torch.compile(backend="eager", fullgraph=True) if compiled else lambda forward: forward
    found = step(Case(model, {"input": x}), wrap=wrap)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(model.state_dict(), stock.state_dict())
    assert found["out"].stride() == expected["out"].stride()


def test_block_keeps_what_it_does_with_no_dropout(make, device):
    x = images(device=device)

    def kept(model):
        return kept_bytes(lambda: model(x), list(model.parameters()))

    assert kept(fastdrop.convert(make(P).to(device))) <= kept(make(0).to(device))


def in_place(self, x):
    return chain(x, F.relu_)


def out_of_place(self, x):
    return chain(x, F.relu)


@pytest.mark.parametrize(
    ("forward", "rule", "holds"),
    [
        (lambda self, x: F.relu(x, inplace=True), in_place, True),
        (lambda self, x: F.relu(x, True), in_place, True),
        (lambda self, x: torch.relu_(x), in_place, True),
        (lambda self, x: F.relu(x, inplace=False), out_of_place, True),
        (lambda self, x: F.relu(x, inplace=True), out_of_place, False),
        (lambda self, x: F.relu(x), in_place, False),
        (lambda self, x: F.relu(x, self.inplace), in_place, False),
        (lambda self, x: F.relu(x, self.inplace), out_of_place, False),
    ],
)
def test_check_tells_relu_from_relu_in_place(forward, rule, holds):
    cls = type("Block", (nn.Module,), {"forward": forward})
    if holds:
        prove(cls, rule)
    else:
        with pytest.raises(Mismatch):
            prove(cls, rule)


def test_callers_tensor_is_written():
    x = images()
    expected = x.relu()
    chain(x, nn.Identity(), F.relu_, nn.Dropout(P), nn.Conv2d(8, 8, 1))
    assert torch.equal(x, expected)


def by_hook(module, seen):
    module.register_forward_hook(lambda module, inputs, output: seen.append(output))


def by_forward(module, seen):
    module.forward = lambda x: seen.append(type(module).forward(module, x)) or seen[-1]


def by_subclass(module, seen):
    cls = type(module)
    module.__class__ = type("Spy", (cls,), {"forward": lambda self, x: seen.append(cls.forward(self, x)) or seen[-1]})


@pytest.mark.parametrize("watch", [by_hook, by_forward, by_subclass])
@pytest.mark.parametrize("name", ["0", "0.0", "0.1", "1"])
def test_tensor_that_somebody_holds_is_written_and_gets_its_gradient(watch, name):
    """As Grad-CAM's hook does."""
    model = nn.Sequential(nn.Sequential(nn.BatchNorm2d(8), nn.Identity()), nn.Identity(), *stack(P)[1:])
    x, seen = images(), []
    fastdrop.convert(model)(x)
    watch(model.get_submodule(name), seen)
    out = model(x)
    assert seen[0].min() == 0 and torch.autograd.grad(out.sum(), seen)[0].any()


def instance(cls):
    """With an input for which it has the least to do, and so is the most likely to return that."""
    name = cls.__name__
    x = torch.randn(2, *[4] * (1 + int(name[-2]) if name[-2].isdigit() else 1), requires_grad=True)
    if cls is nn.Embedding:
        return cls(4, 4), torch.arange(4)
    if "Conv" in name:
        return cls(4, 4, 1), x
    if "Pool" in name:
        return cls(4 if "Adaptive" in name else 1), x
    return cls(2, 4) if cls is nn.GroupNorm else cls(4), x


@pytest.mark.torch_version
@pytest.mark.parametrize("cls", sorted(sequential._ALLOCATING, key=str), ids=lambda cls: cls.__name__)
def test_listed_class_gives_a_tensor_that_is_free_to_write(cls):
    module, x = instance(cls)
    for training in (True, False):
        out = module.train(training)(x)
        assert all(out.data_ptr() != other.data_ptr() for other in (x, *module.state_dict().values()))
        out.relu_().sum().backward()
    assert details(nn.Sequential(module, nn.ReLU(inplace=True), nn.Dropout(P))) == {"2": "with ReLU"}


def test_an_empty_tensor_that_backward_needs_is_not_marked_as_changed():
    model = fastdrop.convert(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.5, inplace=True)))
    model(torch.randn(0, 4)).sum().backward()
    assert torch.equal(model[0].weight.grad, torch.zeros(4, 4))
