"""Tiny models of each family whose blocks skip, and stock twins that make fastdrop's decisions in plain PyTorch."""

import copy
from functools import partial

import pytest
import torch
from drop_path_oracle import P, masked
from model_zoo import Case
from torch import nn

import fastdrop


def _timm(module, cls, side=16, **options):
    model = getattr(pytest.importorskip(f"timm.models.{module}"), cls)(num_classes=3, drop_path_rate=P, **options)
    return model, "x", side, lambda out: out


def _timm_vit(module="vision_transformer", cls="VisionTransformer", **options):
    return _timm(module, cls, img_size=16, patch_size=4, embed_dim=16, depth=2, num_heads=2, **options)


def _timm_part(module, name):
    return getattr(pytest.importorskip(f"timm.{module}"), name)


_eva = partial(_timm_vit, "eva", "Eva", use_rot_pos_emb=True)
_convnext = partial(_timm, "convnext", "ConvNeXt", 32, depths=(1, 1, 1, 1), dims=(8, 8, 12, 16), patch_size=2)
_swin = partial(_timm, img_size=16, patch_size=2, embed_dim=8, depths=(2, 1), num_heads=(2, 2), window_size=4)


def _mixer(block="MixerBlock", **options):
    block = _timm_part("models.mlp_mixer", block)
    return _timm(
        "mlp_mixer", "MlpMixer", img_size=16, patch_size=4, num_blocks=1, embed_dim=12, block_layer=block, **options
    )


def _hiera(**options):
    sizes = {"img_size": (32, 32), "embed_dim": 8, "stages": (2, 1, 1, 1), "q_pool": 2, "mask_unit_size": (4, 4)}
    return _timm("hiera", "Hiera", 32, **sizes, **options)


def _torchvision_convnext():
    convnext = pytest.importorskip("torchvision.models.convnext")
    stages = [convnext.CNBlockConfig(8, 12, 2), convnext.CNBlockConfig(12, None, 1)]
    return convnext.ConvNeXt(stages, P, num_classes=3), "x", 16, lambda out: out


def _torchvision_swin(version=""):
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    block = getattr(swin, f"SwinTransformerBlock{version}")
    model = swin.SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], stochastic_depth_prob=P, num_classes=3, block=block)
    return model, "x", 16, lambda out: out


def _hugging_face(name, side=16, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(drop_path_rate=P, **options)
    return getattr(transformers, f"{name}Model")(config), "pixel_values", side, lambda out: out.last_hidden_state


_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_STAGES = {"hidden_sizes": [8, 12], "depths": [2, 1]}
FAMILIES = {
    "timm_vit": partial(_timm_vit, init_values=1.0),
    "timm_siglip": partial(_timm_vit, class_token=False, global_pool="avg"),  # its residual lies transposed
    "timm_post_norm_vit": lambda: _timm_vit(block_fn=_timm_part("models.vision_transformer", "ResPostBlock")),
    "timm_eva": partial(_eva, init_values=1.0, swiglu_mlp=True, scale_mlp=True),
    "timm_post_norm_eva": partial(_eva, use_post_norm=True),
    "timm_beit": partial(_timm_vit, "beit", "Beit", init_values=1.0, use_shared_rel_pos_bias=True),
    "timm_convnext": _convnext,
    "timm_convnext_v2": partial(_convnext, use_grn=True, ls_init_value=None, conv_mlp=True),
    "timm_swin": partial(_swin, "swin_transformer", "SwinTransformer"),
    "timm_swin_v2": partial(_swin, "swin_transformer_v2", "SwinTransformerV2"),
    "timm_mixer": _mixer,
    "timm_res_mlp": lambda: _mixer("ResBlock", mlp_ratio=2, norm_layer=_timm_part("models.mlp_mixer", "Affine")),
    "timm_gated_mlp": lambda: _mixer("SpatialGatingBlock", mlp_ratio=2, mlp_layer=_timm_part("layers", "GatedMlp")),
    "timm_hiera": partial(_hiera, init_values=1.0),
    "timm_hiera_pooling": partial(_hiera, use_expand_proj=False),
    "torchvision_convnext": _torchvision_convnext,
    "torchvision_swin": _torchvision_swin,
    "torchvision_swin_v2": partial(_torchvision_swin, "V2"),
    "dinov2": partial(_hugging_face, "Dinov2", **_VIT),
    "dinov2_with_registers": partial(_hugging_face, "Dinov2WithRegisters", use_swiglu_ffn=True, **_VIT),
    "dinov3": partial(_hugging_face, "DINOv3ViT", intermediate_size=24, pos_embed_rescale=None, **_VIT),
    "dinov3_convnext": partial(_hugging_face, "DINOv3ConvNext", **_STAGES),
    "beit": partial(_hugging_face, "Beit", intermediate_size=24, use_relative_position_bias=True, **_VIT),
    "swin": partial(
        _hugging_face, "Swin", 20, patch_size=2, embed_dim=8, depths=[2, 1], num_heads=[2, 2], window_size=4
    ),
    "convnext": partial(_hugging_face, "ConvNext", num_stages=2, **_STAGES),
    "convnext_v2": partial(_hugging_face, "ConvNextV2", num_stages=2, **_STAGES),
}


def build(name, batch=7, device="cpu", dtype=torch.float64):
    """Its parameters are all large enough for every branch to show in the output."""
    model, argument, side, pick = FAMILIES[name]()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return Case(model.train(), {argument: torch.randn(batch, 3, side, side)}, pick).to(device, dtype)


def paths(model):
    return [m for m in model.modules() if type(m).__name__.endswith(("DropPath", "StochasticDepth"))]


def rate_name(path):
    return "drop_prob" if hasattr(path, "drop_prob") else "p"


def set_rate(model, p):
    for path in paths(model):
        setattr(path, rate_name(path), p)


def _drop(path, x):
    p = getattr(path, rate_name(path))
    if not (path.training and p):
        return x
    return masked(x, p, fastdrop.new_key(x.device), getattr(path, "scale_by_keep", True))


def with_fastdrop_decisions(case):
    """A stock copy, which computes every sample."""
    case = case._replace(model=copy.deepcopy(case.model))
    for path in paths(case.model):
        path.forward = partial(_drop, path)
    return case
