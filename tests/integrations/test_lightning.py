"""The callback in Lightning's Trainer."""

import importlib
from unittest import mock

import pytest
import torch
from torch import nn
from trainer_checks import ONE_WORKER, assert_equal, assert_no_trace, contain, lines

import fastdrop

pytestmark = [ONE_WORKER, pytest.mark.filterwarnings("ignore:.*does not have many workers")]
contained = pytest.fixture(contain, autouse=True)


@pytest.fixture
def pl():
    pytest.importorskip("lightning")
    return importlib.import_module("lightning_runs")


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_model_from_configure_model_is_converted(pl, package, capsys):
    library = pytest.importorskip(package)
    callback = importlib.import_module(f"fastdrop.integrations.{package}").FastdropCallback()
    model = type("Model", (pl.Steps, library.LightningModule), {})()
    with pl.spy() as fused:
        library.Trainer(**pl.ARGUMENTS, callbacks=callback).fit(model)
    assert fused.call_count == 4 and lines(capsys) == [pl.LINE] and fastdrop.is_enabled()


@pytest.mark.parametrize("ours", [False, True])
def test_resumed_run_equals_an_unbroken_one(pl, ours):
    whole, resumed, broken = pl.Model(), pl.Model(), pl.trainer(ours, max_epochs=1)
    pl.trainer(ours).fit(whole)
    broken.fit(pl.Model())
    broken.save_checkpoint("half.ckpt")
    fastdrop.disable()
    with pl.spy() as fused:
        pl.trainer(ours).fit(resumed, ckpt_path="half.ckpt")
    assert fused.call_count == 2 * ours
    assert_equal(resumed.state_dict(), whole.state_dict())


@pytest.mark.filterwarnings("ignore:.*is already saved during checkpointing")
def test_checkpoint_holds_no_trace_even_of_a_module_among_the_hyperparameters(pl):
    model, trainer = pl.Wrapper(pl.network()), pl.trainer()
    trainer.fit(model)
    model.net.outputs = [model.net(torch.randn(2, 4))]  # deepcopy refuses such a tensor, and pickle does not
    model.hparams["parts"] = {"all": [model.net]}
    trainer.save_checkpoint("last.ckpt")
    assert_no_trace(".")
    assert model.hparams.net is model.net and type(model.net) is not nn.Sequential
    loaded = pl.Wrapper.load_from_checkpoint("last.ckpt", weights_only=False)
    assert_equal(loaded.state_dict(), model.state_dict())


def test_training_goes_on_after_an_error(pl):
    model = pl.Model()
    with mock.patch.object(pl.Model, "backward", side_effect=MemoryError), pytest.raises(MemoryError):
        pl.trainer().fit(model)
    assert fastdrop.is_enabled()
    with pl.spy() as fused:
        pl.trainer().fit(model)
    assert fused.call_count == 4


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_model(pl, whole, fresh_compiler):
    model, graphs = pl.Model(), []
    compile = torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    model.net = pl.network() if whole else compile(pl.network())
    pl.trainer().fit(compile(model) if whole else model)
    assert len(graphs) == 1 and "fastdrop.dropout_linear" in graphs[0].code
