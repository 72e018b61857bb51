"""Small versions of transformers' models with deformable attention, built with no download."""

import torch

WIDTH, HEADS = 32, 2
LAYERS = {"d_model": WIDTH, "encoder_ffn_dim": WIDTH, "decoder_ffn_dim": WIDTH, "num_queries": 6, "num_labels": 3}
LAYERS |= {"encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": HEADS, "decoder_attention_heads": HEADS}
REAL_TIME = LAYERS | {"encoder_in_channels": [8, 8, 8], "encoder_hidden_dim": WIDTH, "decoder_in_channels": [WIDTH] * 3}


def _resnet(library, *stages):
    """Its activation is smooth, so that a difference in the last bit cannot switch a gradient on or off."""
    sizes = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    return library.ResNetConfig(**sizes, layer_type="basic", hidden_act="silu", out_indices=list(stages))


def _own_backbone(library, backbone):
    """Releases before 5 would otherwise download one."""
    older = {"use_timm_backbone": False, "use_pretrained_backbone": False, "backbone": None}
    return {"backbone_config": backbone, **(older if library.__version__.startswith("4.") else {})}


def _deformable_detr(library):
    config = library.DeformableDetrConfig(**LAYERS, **_own_backbone(library, _resnet(library, 2, 3, 4)))
    return library.DeformableDetrForObjectDetection(config)


def _grounding_dino(library):
    swin = library.SwinConfig(embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, out_indices=[2, 3, 4])
    text = {"model_type": "bert", "vocab_size": 1100, "hidden_size": 8, "intermediate_size": 8}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    config = library.GroundingDinoConfig(**LAYERS, **_own_backbone(library, swin), text_config=text, max_text_len=5)
    return library.GroundingDinoForObjectDetection(config)


def _mask2former(library):
    widths = ["feature_size", "mask_feature_size", "hidden_dim", "encoder_feedforward_dim", "dim_feedforward"]
    settings = {"encoder_layers": 2, "decoder_layers": 2, "num_attention_heads": HEADS, "num_queries": 6}
    config = library.Mask2FormerConfig(
        backbone_config=_resnet(library, 1, 2, 3, 4), **dict.fromkeys(widths, WIDTH), **settings
    )
    return library.Mask2FormerForUniversalSegmentation(config)


def _rt_detr_v2(library, **settings):
    config = library.RTDetrV2Config(backbone_config=_resnet(library, 2, 3, 4), **REAL_TIME, **settings)
    return library.RTDetrV2ForObjectDetection(config)


def _d_fine(library):
    config = library.DFineConfig(backbone_config=_resnet(library, 2, 3, 4), **REAL_TIME, decoder_n_points=[3, 6, 2])
    return library.DFineForObjectDetection(config)


MODELS = {
    "deformable_detr": _deformable_detr,
    "grounding_dino": _grounding_dino,
    "mask2former": _mask2former,
    "rt_detr_v2": _rt_detr_v2,
    "rt_detr_v2-discrete": lambda library: _rt_detr_v2(library, decoder_method="discrete"),
    "d_fine": _d_fine,
}


def build(library, name, device="cpu", dtype=torch.float32, noise=0.05):
    """A model and its inputs. Without `noise` in the weights, many samples lie at whole coordinates."""
    torch.manual_seed(0)
    model = MODELS[name](library).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=noise)
    inputs = {"pixel_values": torch.randn(2, 3, 64, 96).to(device, dtype)}
    if name == "grounding_dino":
        inputs["input_ids"] = torch.tensor([[101, 5, 6, 1012, 102]] * 2, device=device)
    return model.to(device, dtype), inputs


def predictions(output):
    names = "logits", "pred_boxes", "class_queries_logits", "masks_queries_logits"
    return [output[name] for name in names if name in output]


def outcome(model, inputs):
    """The predictions, and the gradient of each parameter that has one."""
    model.zero_grad()
    results = predictions(model(**inputs))
    sum(result.sin().mean() for result in results).backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return [result.detach() for result in results], gradients
