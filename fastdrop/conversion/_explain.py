"""Finds a model's dropouts and gives each a status, without running the model."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import nn

from fastdrop.conversion._convert import check_model, has_own_forward, own_class
from fastdrop.conversion._fusions import Fusions, Use, change, fusions_of, label
from fastdrop.conversion._report import Explanation, Site, report
from fastdrop.conversion._scanning import Reading
from fastdrop.conversion._table import Lookalike, try_rules
from fastdrop.conversion.classes import is_converted_dropout, is_plain_sequential, stock_of
from fastdrop.dropouts import TWINS
from fastdrop.enabling import is_enabled
from fastdrop.layers import ResidualDropPath, WithDropout
from fastdrop.sequential import DROPOUTS, FORWARDS, Sequential

_DROPOUT_NAME = re.compile("(Dropout|DropPath|DropBlock|StochasticDepth)([123]d)?$")
_ATTENTION_NAME = re.compile("Attention|Attn")
_ATTENTION_RATES = ("dropout", "dropout_p", "dropout_prob")  # besides those that say "att"
_ON_A_GPU = "on a GPU, torch's kernel unless the call is in 16 bits and has a mask that rules out flash and cuDNN"


@dataclass
class _Place:
    """A module, and what holds for the children that it calls."""

    module: Any
    stock: type
    fusions: Fusions
    reading: Reading
    device: str
    idle: str | None  # why nothing calls it
    deep_names: frozenset[str]  # what it or a module above it takes from other objects, and so may call directly


def _device(module: nn.Module, outer: str) -> str:
    tensor = next(chain(module.parameters(), module.buffers()), None)
    return outer if tensor is None or tensor.is_meta else tensor.device.type


def _covered(detail: str) -> Use:
    """The use of a dropout that only `enable` reaches."""
    return ("enabled", detail) if is_enabled() else ("stock", f"{detail}; needs enable()")


def _attends(place: _Place) -> bool:
    return place.reading.attends or _ATTENTION_NAME.search(place.stock.__name__) is not None


def _attention_use(place: _Place, detail: str) -> Use:
    kernel = getattr(getattr(place.module, "config", None), "_attn_implementation", None)
    if kernel not in (None, "eager", "sdpa"):
        return "stock", f"{detail}; {kernel} has its own kernel"
    is_fused = kernel == "sdpa" or place.reading.attends or isinstance(place.module, nn.MultiheadAttention)
    if is_fused and place.device == "cuda" and is_enabled():
        return "depends", f"{detail}; {_ON_A_GPU}"
    return _covered(detail)


def _recurrent_use(place: _Place) -> Use:
    detail = f"recurrent dropout inside {place.stock.__name__}"
    if place.module.num_layers == 1:
        return "unused", f"{detail}, which drops between layers and has only one"
    if place.device == "cuda" and torch.backends.cudnn.enabled:
        return "stock", f"{detail}; on a GPU, cuDNN's"
    return _covered(detail)


def _held_rates(place: _Place) -> Iterator[tuple[float, Use]]:
    """Rates that the forward reads from the module and hands to code that is not followed."""
    name, rates, helper = place.stock.__name__, place.reading.rates, place.reading.helper
    candidates = [key for key in rates if "att" in key] + [key for key in _ATTENTION_RATES if key in rates]
    for key, p in rates.items():
        if _attends(place) and key in candidates[:1]:
            yield p, _attention_use(place, f"attention dropout inside {name}")
        elif p and helper and "drop_path" not in key:
            yield p, _covered(f"{name} calls F.dropout through {helper}")
        elif p:
            yield p, ("depends", f"{name} reads {key}, and only a run shows what it does with that")


def _own_uses(place: _Place) -> list[tuple[Any, Use]]:
    """The p and the use of each dropout that the module runs without a child."""
    module, name = place.module, place.stock.__name__
    if isinstance(module, nn.RNNBase):
        return [(module.dropout, _recurrent_use(place))]
    if isinstance(module, nn.MultiheadAttention):
        return [(module.dropout, _attention_use(place, f"attention dropout inside {name}"))]
    if place.fusions.calls or isinstance(module, WithDropout):  # whose child holds the rate
        return place.fusions.calls
    uses = []
    for p, ours in place.reading.calls:
        status = "alone" if ours == "dropout" else "skips" if ours == "residual_drop_path" else "fused"
        uses.append((p, (status, f"{name} calls functional.{ours}") if ours else _covered(f"{name} calls F.dropout")))
    # A call whose p could not be read most likely takes one of the rates, which must not be counted twice.
    return uses if any(p is None for p, _ in uses) else [*uses, *_held_rates(place)]


def _unknown_use(place: _Place, detail: str) -> Use:
    """Of a dropout module that runs its own code."""
    if any(call.ours for call in place.reading.calls):
        return "alone", detail
    return _covered(detail) if place.reading.calls or place.reading.helper else ("stock", detail)


def _dropout_uses(place: _Place, key: str, owner: _Place | None) -> list[Use]:
    """Of one of torch's dropout modules, or a subclass."""
    dropout, cls = place.module, own_class(place.module)
    if cls not in DROPOUTS:
        return [_unknown_use(place, f"{label(dropout)} has no rule")]
    if owner and _attends(owner) and owner.reading.reads_p(key):
        return [_attention_use(owner, f"attention dropout: {label(owner.module)} passes its p on")]
    if changed := change(dropout):
        runs_ours = type(dropout).forward is FORWARDS[cls] and not has_own_forward(dropout)
        return [("alone" if runs_ours else "stock", f"it {changed}")]
    if owner is None:
        return [("alone", "nothing stands beside it")]
    name = label(owner.module)
    if isinstance(owner.module, WithDropout):
        obstacle = owner.module._obstacle(dropout)
        return [("alone", f"{name} {obstacle}") if obstacle else ("fused", f"with {name}")]
    return owner.fusions.uses.get(id(dropout)) or [("alone", owner.fusions.refusal or f"{name} does not fuse it")]


def _is_foreign_dropout(place: _Place) -> bool:
    """Another library's drop path, or another leaf that is named like a dropout."""
    is_leaf = next(place.module.children(), None) is None and not isinstance(place.module, ResidualDropPath)
    return is_leaf and _DROPOUT_NAME.search(place.stock.__name__) is not None


def _foreign_uses(place: _Place, owner: _Place | None) -> list[Use]:
    if owner and (uses := owner.fusions.uses.get(id(place.module))):
        return uses
    if (refusal := place.fusions.refusal) is None:
        return [("alone", f"in place of {place.stock.__name__}")]
    return [_unknown_use(place, refusal)]


def _idle_adapters(layer: Any) -> dict[str, str]:
    """By their paths, the parts of one of PEFT's layers that it passes over, and why."""
    children = dict(layer.named_children())
    holder = next((key for key in ("lora_dropout", "modules_to_save") if key in children), None)
    if holder is None or not hasattr(layer, "active_adapters"):
        return {}
    for setting in ("disable_adapters", "merged"):
        if getattr(layer, setting, False) is True:
            return {holder: f"{label(layer)} runs its own code because of {setting}=True"}
    if len(children.get("lora_embedding_A", ())):
        return {holder: "PEFT applies no dropout to an embedding"}
    adapters = set(children[holder])
    idle = {f"{holder}.{name}": "its adapter is not active" for name in adapters.difference(layer.active_adapters)}
    return idle | ({"original_module": "the adapter's copy runs in its place"} if len(idle) < len(adapters) else {})


def _idle_children(place: _Place) -> dict[str, str]:
    if has_own_forward(place.module):
        return {}
    names = place.reading.idle_children() - place.deep_names
    kept = {key for key in names if _attends(place) and place.reading.reads_p(key)}
    reason = f"{label(place.module)}'s forward does not call it"
    return dict.fromkeys(names - kept, reason) | _idle_adapters(place.module)


class _Survey:
    """One walk over a model."""

    def __init__(self, model: nn.Module) -> None:
        self.rules = cache(try_rules)
        self.sites: list[Site] = []
        self.refusals: dict[str, None] = {}  # an ordered set
        self.has_converted = self.has_unconverted = False
        for module in model.modules():  # before any plan is made, as a check can admit a class as a layer
            stock = stock_of(own_class(module))
            self.rules(stock)
            self.has_converted |= stock is not own_class(module) or is_converted_dropout(module)

    def fusions(self, module: nn.Module, stock: Any) -> Fusions:
        (match, refusals), name = self.rules(stock), stock.__name__
        is_ours = issubclass(stock, Sequential) and stock.forward is Sequential.forward
        is_sequential = is_ours or is_plain_sequential(stock)
        self.refusals |= {f"A rule for {name} was refused: {refusal}.": None for refusal in refusals}
        if (is_sequential or match) and has_own_forward(module):
            return Fusions(refusal=f"{name} has a forward of its own")
        if is_sequential:
            match = None
        elif not match:
            if refusals and isinstance(refusals[0], Lookalike):
                return Fusions(refusal=f"no rule fits {name}")
            return Fusions(refusal=f"{name} is skipped: {refusals[0]}" if refusals else f"{name} has no rule")
        elif method := match.proof.replaced_method(stock, module):
            self.refusals[f"A rule for {name} was refused: its {method} was replaced."] = None
            return Fusions(refusal=f"{name} is skipped: its {method} was replaced")
        found = fusions_of(module, stock, match)
        if not is_ours and own_class(module) is stock and not found.refusal:
            found.is_pending = bool(found.uses or match)
        return found

    def add_sites(self, name: str, place: _Place, owner: _Place | None) -> None:
        module = place.module
        p = next((vars(module)[key] for key in ("p", "drop_prob", "prob") if key in vars(module)), None)
        is_unconverted = place.fusions.is_pending or (own_class(module) in TWINS and not is_converted_dropout(module))
        fuses_later = owner is not None and owner.fusions.is_pending
        self.has_unconverted |= is_unconverted
        if isinstance(module, (*TWINS, nn.AlphaDropout, nn.FeatureAlphaDropout)):
            uses = [(p, use) for use in _dropout_uses(place, name.rpartition(".")[2], owner)]
        elif _is_foreign_dropout(place):
            uses = [(p, use) for use in _foreign_uses(place, owner)]
        else:
            uses, fuses_later = _own_uses(place), is_unconverted
        for p, (status, detail) in uses:
            p = p if isinstance(p, (int, float)) else None
            waits = is_unconverted if status == "alone" else fuses_later and status in ("fused", "skips")
            if p == 0:
                status, detail = "off", "p is 0"
            elif place.idle:
                status, detail = "unused", place.idle
            elif place.device not in ("cpu", "cuda"):
                status, detail = "stock", f"fastdrop has no kernels for {place.device}"
            elif waits and self.has_converted:
                status, detail = "pending", f"needs convert(), then {status}: {detail}"
            self.sites.append(Site(name or "(model)", p, status, detail))

    def visit(self, name: str, module: nn.Module, owner: _Place | None, idle: dict[str, str]) -> None:
        """`idle` says why modules are not called, by their paths from this one, whose own is empty."""
        stock = stock_of(own_class(module))
        fusions, reading = self.fusions(module, stock), Reading(stock, module)
        if owner and id(module) in owner.fusions.inlined:  # its owner's rule runs its steps
            fusions = replace(owner.fusions, calls=[])
        device = _device(module, owner.device if owner else "cpu")
        deep_names = frozenset(reading.deep_names).union(owner.deep_names if owner else ())
        place = _Place(module, stock, fusions, reading, device, idle.get(""), deep_names)
        self.add_sites(name, place, owner)
        if not isinstance(module, (nn.ModuleDict, nn.ModuleList)):  # these have no forward: their owner calls
            owner, idle = place, idle | _idle_children(place)
        for key, child in module.named_children():
            inner = {path.partition(".")[2]: why for path, why in idle.items() if path.partition(".")[0] in (key, "")}
            self.visit(f"{name}.{key}" if name else key, child, owner, inner)


def explain(model: nn.Module) -> Explanation:
    """A printable account of the model's dropouts in training: what each is fused with, or why it is not.

    It reads the model and does not run it. `compare` lists what a step really runs.
    """
    check_model(model)
    survey = _Survey(model)
    survey.visit("", model, None, {})
    is_partial = survey.has_unconverted and survey.has_converted
    is_preview = survey.has_unconverted and not survey.has_converted
    return report(survey.sites, survey.refusals, is_preview=is_preview, is_partial=is_partial)
