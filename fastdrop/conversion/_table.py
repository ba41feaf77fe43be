"""Which rule serves which class. Classes are matched by name, so no library is imported."""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from types import FunctionType
from typing import NamedTuple

from torch import nn

from fastdrop.conversion import _attention, _blocks, _foreign, _lora, _paths, _rules
from fastdrop.conversion._inlining import set_steps
from fastdrop.conversion._proof import Mismatch, Proof, parameters, prove
from fastdrop.dropouts import unpatched
from fastdrop.ops import lora
from fastdrop.runtime import private


class Rule(NamedTuple):
    target: type | str  # a class, or a pattern for `module.Class`
    forward: Callable
    assumes: Callable | None = None
    steps: Callable | None = None  # gives the steps that `forward` chains, or none, for a parent's rule to take over
    # Under torch.compile on a GPU, the elements of input from which the rule still runs. Inductor fuses a converted
    # dropout module by itself, so a rule that only chains modules never does. One that replaces F.dropout always does.
    compiled_from: int | None = None
    skips: bool = False  # then the class's methods may see only some samples, and must be as its library wrote them
    follows_methods: bool = True  # not where the rule calls them as the class does, and they have many branches
    # Where the class's name in `target` has a wildcard, a regular expression for the names that are known to pass.
    written_for: str = ""

    def is_meant_for(self, cls: type) -> bool:
        """Whether a refusal of this class, which `target` matches, means that something has changed."""
        is_named = not isinstance(self.target, str) or self.target.rpartition(".")[2] == cls.__name__
        return is_named or re.fullmatch(self.written_for, cls.__name__) is not None


class Lookalike(Mismatch):
    """The refusal of a class that only a wildcard brought to the rule."""


_BERTS = "(Bert|Camembert|Deberta|DebertaV2|Electra|Ernie|MPNet|Roberta|XLMRoberta)(Self)?Output"
_T5S = r"M?T5\w+"


# A wide pattern is safe, because each class that matches is checked.
RULES = [
    Rule(nn.TransformerEncoderLayer, _rules.encoder_layer),
    Rule(nn.TransformerDecoderLayer, _rules.decoder_layer),
    Rule("peft.tuners.lora.layer.Linear", _lora.lora_linear, compiled_from=lora.COMPILED_FROM),
    Rule("peft.tuners.lora.bnb.Linear4bit", _lora.lora_linear_4bit, compiled_from=lora.COMPILED_FROM),
    Rule("transformers.models.*Output", _rules.bert_output, written_for=_BERTS),
    Rule("transformers.models.*GPT2MLP", _rules.gpt2_mlp, written_for="GPT2MLP"),
    Rule("transformers.models.*DenseActDense", _rules.t5_dense, written_for=_T5S),
    Rule("transformers.models.*DenseGatedActDense", _rules.t5_gated_dense, written_for=_T5S),
    Rule("transformers.models.*LayerFF", _rules.t5_feed_forward, written_for=_T5S),
    Rule("transformers.models.*LayerSelfAttention", _rules.t5_self_attention, written_for=_T5S),
    Rule("transformers.models.*LayerCrossAttention", _rules.t5_cross_attention, written_for=_T5S),
    Rule("transformers.models.*.ViTLayer", _blocks.vit_layer),
    Rule("transformers.models.distilbert.*.FFN", _blocks.distilbert_ffn, steps=_blocks.distilbert_ffn_steps),
    Rule("transformers.models.distilbert.*.TransformerBlock", _blocks.distilbert_block),
    Rule("transformers.models.*.Wav2Vec2FeedForward", _blocks.wav2vec2_ffn, steps=_blocks.wav2vec2_ffn_steps),
    Rule("transformers.models.*.Wav2Vec2EncoderLayer", _blocks.wav2vec2_layer),
    Rule("transformers.models.*.Wav2Vec2EncoderLayerStableLayerNorm", _blocks.wav2vec2_pre_norm_layer),
    Rule("transformers.models.*.BartEncoderLayer", _blocks.bart_encoder_layer, compiled_from=0),
    Rule("transformers.models.*.BartDecoderLayer", _blocks.bart_decoder_layer, compiled_from=0),
    Rule("transformers.models.*.WhisperEncoderLayer", _blocks.whisper_encoder_layer, compiled_from=0),
    Rule("transformers.models.*.WhisperDecoderLayer", _blocks.whisper_decoder_layer, compiled_from=0),
    Rule("transformers.models.*.OPTDecoderLayer", _blocks.opt_layer, compiled_from=0),
    Rule("transformers.models.*.MPNetSelfAttention", _attention.mpnet, _attention.unfused_mpnet, compiled_from=0),
    Rule(
        "transformers.models.deberta_v2.*.DisentangledSelfAttention",
        _attention.deberta,
        _attention.unfused_deberta,
        compiled_from=0,
        follows_methods=False,
    ),
    Rule("diffusers.models.resnet.ResnetBlock2D", _blocks.resnet_block),
    Rule("timm.layers.*.Mlp", _rules.timm_mlp, steps=_rules.timm_mlp_steps),
    *[Rule(*fields, compiled_from=0, written_for=".*") for fields in _paths.PATHS],
    *[Rule(*fields, compiled_from=0, skips=True, written_for=".*") for fields in _paths.BLOCKS],
]


def add_rule(targets: type | str | Sequence[type | str], forward: Callable, *, assumes: Callable | None = None) -> None:
    """Makes later calls of `convert` give these classes `forward` in training mode. The latest rule comes first.

    A target is a class or a pattern such as "my_package.*.Block". The rule applies to a class only if `forward`, with
    nothing fused, computes what the class's own forward does. Where `forward` cannot be read that way, `assumes` is
    compared in its place, and you vouch that the two agree.
    """
    targets = [targets] if isinstance(targets, str) or not isinstance(targets, Sequence) else targets
    for target in targets:
        if not isinstance(target, str) and not (isinstance(target, type) and issubclass(target, nn.Module)):
            raise TypeError(f"a target must be a subclass of nn.Module or a pattern for its name, not {target!r}")
    for name, function in {"forward": forward, "assumes": forward if assumes is None else assumes}.items():
        if not isinstance(function, FunctionType):
            raise TypeError(f"{name} must be a Python function, not {type(function).__name__}")
        if any(parameter.kind is not parameter.POSITIONAL_OR_KEYWORD for parameter in parameters(function)):
            raise ValueError(f"{name} must name its positional arguments: no *args, / or *")
        if [(p.name, p.default) for p in parameters(function)] != [(p.name, p.default) for p in parameters(forward)]:
            raise ValueError("assumes must take the same arguments as forward")
    RULES[:0] = [Rule(target, forward, assumes, compiled_from=0, written_for=".*") for target in targets]


class Match(NamedTuple):
    """A rule that holds for a class."""

    forward: Callable
    proof: Proof
    steps: Callable | None
    compiled_from: int | None
    follows_methods: bool


def try_rules(cls: type) -> tuple[Match | None, list[Mismatch]]:
    """The first rule that holds for exactly this class, and why each earlier one that names it was refused."""
    path, refusals = f"{cls.__module__}.{cls.__qualname__}", _foreign.admit(cls)
    if cls in (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer) and not private.has(private.TRANSFORMER_LAYERS):
        return None, refusals
    for rule in RULES:
        target, forward, assumes, steps, compiled_from, skips, follows_methods, _ = rule
        if fnmatchcase(path, target) if isinstance(target, str) else target is cls:
            try:
                proof = prove(cls, assumes or forward, follows_methods and not skips)
                if skips and (patched := [name for name, _ in proof.methods if not unpatched(cls, name)]):
                    raise Mismatch(f"its {patched[0]} is patched")
            except Mismatch as mismatch:
                refusals.append(mismatch if rule.is_meant_for(cls) else Lookalike(*mismatch.args))
            else:
                _foreign.admit_imported()
                set_steps(cls, cls, proof, steps)
                return Match(forward, proof, steps, compiled_from, follows_methods), refusals
    return None, refusals
