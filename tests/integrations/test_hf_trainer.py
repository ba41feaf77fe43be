"""The callback in Hugging Face's Trainer and its subclasses."""

import importlib
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from trainer_checks import ONE_WORKER, assert_equal, assert_no_trace, contain, lines

import fastdrop
from fastdrop.ops import lora

pytestmark = ONE_WORKER
contained = pytest.fixture(contain, autouse=True)


@pytest.fixture
def hf():
    pytest.importorskip("transformers")
    state = pytest.importorskip("accelerate.state")
    yield importlib.import_module("hf_runs")
    state.AcceleratorState._reset_state(reset_partial_state=True)


def test_equals_the_two_lines_and_says_so_once(hf, capsys):
    trainer = hf.trainer(hf.bert())
    assert not fastdrop.is_enabled()
    assert hf.fused_norms(trainer.train) == 8
    assert lines(capsys) == [hf.BERT_LINE] and fastdrop.is_enabled()
    by_hand = hf.trainer(fastdrop.convert(hf.bert()), callbacks=())
    by_hand.train()
    assert_equal(trainer.model.state_dict(), by_hand.model.state_dict())


@pytest.mark.parametrize("ours", [False, True])
def test_resumed_run_equals_an_unbroken_one(hf, ours):
    options = {} if ours else {"callbacks": ()}
    whole = hf.trainer(hf.bert(), **options)
    whole.train()
    fastdrop.disable()
    resumed = hf.trainer(hf.bert(), restore_callback_states_from_checkpoint=True, **options)
    assert hf.fused_norms(lambda: resumed.train("out/checkpoint-2")) == 4 * ours
    assert_equal(resumed.model.state_dict(), whole.model.state_dict())


def test_checkpoints_hold_no_trace(hf):
    trainer = hf.trainer(hf.bert())
    trainer.train()
    trainer.save_model()
    assert_no_trace("out")
    assert_equal(type(hf.bert()).from_pretrained("out").state_dict(), trainer.model.state_dict())


def test_each_trials_new_model_is_converted(hf, capsys):
    trainer = hf.trainer(model_init=hf.bert, save_strategy="no")
    assert [hf.fused_norms(trainer.train) for _ in range(2)] == [8, 8]
    assert lines(capsys) == [hf.BERT_LINE] * 2


def test_training_goes_on_after_an_error(hf):
    trainer = hf.trainer(hf.bert(), save_strategy="no")
    with mock.patch.object(trainer, "compute_loss", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert fastdrop.is_enabled() and hf.fused_norms(trainer.train) == 8


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.EmbeddingBag(16, 8), nn.GELU(), nn.Dropout(), nn.Linear(8, 2))

    def forward(self, input_ids, labels):
        return {"loss": nn.functional.cross_entropy(self.layers(input_ids), labels)}


def test_model_that_the_trainer_compiles(hf, fresh_compiler):
    graphs = []
    compile = partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    with mock.patch.object(torch, "compile", lambda model, **_: compile(model)):
        hf.trainer(Classifier(), torch_compile_backend="eager", save_strategy="no").train()
    assert len(graphs) == 1 and "fastdrop.dropout_linear" in graphs[0].code


@pytest.mark.parametrize("bf16", [False, True])
def test_adapters_that_trl_adds_are_fused(hf, capsys, bf16):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))

    def train(*checkpoint):
        trainer = trl.SFTTrainer(
            hf.llama(),
            trl.SFTConfig(**hf.ARGUMENTS, bf16=bf16),
            train_dataset=datasets.Dataset.from_dict({"text": hf.texts()}),
            processing_class=hf.tokenizer(),
            peft_config=peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"]),
            callbacks=[hf.FastdropCallback()],
        )
        with mock.patch.object(lora, "call", wraps=lora.call) as fused:
            trainer.train(*checkpoint)
        return peft.get_peft_model_state_dict(trainer.model), [call.args[1] for call in fused.call_args_list]

    whole, rates = train()
    assert rates == [0.1] * 16  # 2 adapters and 4 steps, each recomputed under TRL's checkpointing
    assert lines(capsys) == ["fastdrop: enabled; converted 2 peft's Linear and 2 dropout modules with p > 0"]
    assert all(weight.any() for weight in whole.values())  # lora_B starts at 0
    assert_no_trace("out")
    assert_equal(train("out/checkpoint-2")[0], whole)


def test_sentence_transformers(hf, capsys):
    st, datasets = map(pytest.importorskip, ("sentence_transformers", "datasets"))
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    hf.bert().bert.save_pretrained("bert")
    hf.tokenizer().save_pretrained("bert")

    def train(*checkpoint):
        model = st.SentenceTransformer("bert", device="cpu", local_files_only=True)
        trainer = st.SentenceTransformerTrainer(
            model,
            st.SentenceTransformerTrainingArguments(**hf.ARGUMENTS),
            datasets.Dataset.from_dict({"anchor": hf.texts(0), "positive": hf.texts(1)}),
            loss=MultipleNegativesRankingLoss(model),
            callbacks=[hf.FastdropCallback()],
        )
        assert hf.fused_norms(lambda: trainer.train(*checkpoint))
        return model.state_dict()

    whole = train()
    assert lines(capsys) == [hf.BERT_LINE.replace("5 dropout", "4 dropout")]
    assert_no_trace("out")
    assert_equal(train("out/checkpoint-2"), whole)
