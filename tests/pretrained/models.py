"""Small random detectors of the transformers library, saved as the hub holds them."""

import torch
import transformers

LABELS = ["N/A", "Triangle", "moon", "disk"]

_DECODER = {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 16, "num_queries": 10}
_ENCODER = {"encoder_layers": 1, "encoder_ffn_dim": 16, "encoder_attention_heads": 2}
_HYBRID = _ENCODER | {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [8] * 2,
    "decoder_in_channels": [32] * 2,
    "feat_strides": [16, 32],
    "encode_proj_layers": [1],
    "num_feature_levels": 2,
    "decoder_attention_heads": 2,
    "num_denoising": 8,
    "anchor_image_size": [64, 64],
}
_RESNET = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4, "layer_type": "basic"}
_RT_RESNET = _RESNET | {"model_type": "rt_detr_resnet", "out_indices": [3, 4]}
_HGNET = {f"stage_{part}_channels": [8] * 4 for part in ("in", "mid", "out")} | {
    "model_type": "hgnet_v2",
    "stem_channels": [3, 8, 8],
    "hidden_sizes": [8] * 4,
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
    "out_indices": [3, 4],
}
_VIT = {
    "model_type": "rf_detr_dinov2",
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 64,
    "patch_size": 8,
    "num_windows": 2,
    "out_indices": [2],
}
_SQUARE = {"size": {"height": 64, "width": 64}}

# For each type of model: its config, its image processor, and the processor's settings.
MODELS = {
    "detr": (
        _ENCODER | {"backbone_config": {"model_type": "timm_backbone", "backbone": "test_resnet"}},
        "DetrImageProcessor",
        {"size": {"shortest_edge": 64, "longest_edge": 128}},
    ),
    "rt_detr": (_HYBRID | {"backbone_config": _RT_RESNET}, "RTDetrImageProcessor", _SQUARE),
    "rt_detr_v2": (
        _HYBRID | {"backbone_config": _RT_RESNET, "decoder_n_levels": 2},
        "RTDetrImageProcessor",
        _SQUARE,
    ),
    "d_fine": (
        _HYBRID | {"backbone_config": _HGNET, "depth_mult": 0.34},
        "RTDetrImageProcessor",
        _SQUARE,
    ),
    "rf_detr": (
        {"backbone_config": _VIT, "group_detr": 2, "c2f_num_blocks": 1},
        "RfDetrImageProcessor",
        _SQUARE | {"image_mean": [0.2, 0.5, 0.7], "image_std": [0.5, 0.3, 0.2]},
    ),
}


def save_model(kind, folder):
    settings, processor, preprocessing = MODELS[kind]
    config = transformers.AutoConfig.for_model(
        kind, **_DECODER, **settings, id2label=dict(enumerate(LABELS))
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    with torch.no_grad():  # The initial weights would give much the same for every image and query.
        for weight in model.parameters():
            if weight.ndim > 1:
                weight.normal_(std=1.2 * weight[0].numel() ** -0.5)
        if kind == "detr":
            model.class_labels_classifier.bias[3] += 3  # So that a class of the shapes is found.
    model.save_pretrained(folder)
    getattr(transformers, processor)(**preprocessing).save_pretrained(folder)
    return folder
