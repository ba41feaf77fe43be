"""Tiny models for Hugging Face's trainers."""

from unittest import mock

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from fastdrop import functional
from fastdrop.integrations.transformers import FastdropCallback

WORDS = ["[PAD]", "[UNK]", "[EOS]", *"abcdefghijklm"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
ARGUMENTS = {
    "output_dir": "out",
    "use_cpu": True,
    "report_to": "none",
    "disable_tqdm": True,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "learning_rate": 0.01,
    "save_steps": 2,
}
BERT_LINE = "fastdrop: enabled; converted 1 BertSelfOutput, 1 BertOutput and 5 dropout modules with p > 0"


def texts(seed=0):
    rows = torch.randint(3, len(WORDS), (12, 6), generator=torch.Generator().manual_seed(seed))
    return [" ".join(WORDS[index] for index in row) for row in rows]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", eos_token="[EOS]")


def bert():
    torch.manual_seed(0)
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES))


def llama():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def trainer(model=None, *, model_init=None, callbacks=(FastdropCallback,), **arguments):
    rows = [{"input_ids": ids, "labels": ids[0] % 2} for ids in tokenizer()(texts())["input_ids"]]
    arguments = transformers.TrainingArguments(**ARGUMENTS | arguments)
    return transformers.Trainer(model, arguments, train_dataset=rows, model_init=model_init, callbacks=[*callbacks])


def fused_norms(run):
    """How many times the fused dropout, add and LayerNorm of BERT's blocks runs."""
    with mock.patch.object(functional, "dropout_add_layer_norm", wraps=functional.dropout_add_layer_norm) as spy:
        run()
    return spy.call_count
