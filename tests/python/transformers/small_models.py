"""Whole models of transformers, small and with random weights."""

import copy

import torch
import transformers

from support_compat import randomised, with_parameter_gradients

# On a busy machine, a team of threads would wait far longer than these small layers take.
torch.set_num_threads(1)

RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
LAST_STAGES = ["stage2", "stage3", "stage4"]
DETR = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "num_queries": 10,
}
REAL_TIME = {**DETR, "encoder_hidden_dim": 32, "encoder_in_channels": [16, 24, 32]}
TEXT = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "vocab_size": 1100,
}
VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 128,
    "patch_size": 16,
    "out_indices": [1],
}
ON_VIT = {
    "d_model": 32,
    "decoder_layers": 2,
    "decoder_ffn_dim": 32,
    "decoder_cross_attention_heads": 2,
    "num_queries": 10,
    "group_detr": 2,
}


def swin(**options):
    sizes = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
    return transformers.SwinConfig(**sizes, **options)


def _detector(name, **options):
    config = getattr(transformers, f"{name}Config")(**options)
    return getattr(transformers, f"{name}ForObjectDetection")(config)


def deformable_detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=LAST_STAGES)
    return _detector("DeformableDetr", backbone_config=backbone, **DETR)


def grounding_dino(name="GroundingDino"):
    backbone, text = swin(out_features=LAST_STAGES), transformers.BertConfig(**TEXT)
    return _detector(name, backbone_config=backbone, text_config=text, **DETR)


def mm_grounding_dino():
    return grounding_dino("MMGroundingDino")


def omdet_turbo():
    return _detector(
        "OmDetTurbo",
        backbone_config=swin(out_features=LAST_STAGES),
        text_config=transformers.CLIPTextConfig(**TEXT, bos_token_id=101, eos_token_id=102),
        apply_layernorm_after_vision_backbone=False,
        text_projection_in_dim=16,
        text_projection_out_dim=16,
        class_embed_dim=16,
        task_encoder_hidden_dim=16,
        encoder_hidden_dim=32,
        vision_features_channels=[32] * 3,
        encoder_in_channels=[16, 32, 64],
        encoder_dim_feedforward=32,
        decoder_hidden_dim=32,
        decoder_num_layers=2,
        decoder_dim_feedforward=32,
        num_queries=10,
    )


def lw_detr():
    backbone = transformers.LwDetrViTConfig(**VIT, pretrain_image_size=64, num_windows=4)
    return _detector("LwDetr", backbone_config=backbone, projector_scale_factors=[1.0], **ON_VIT)


def rf_detr():
    backbone = transformers.RfDetrDinov2Config(**VIT, num_windows=2)
    return _detector("RfDetr", backbone_config=backbone, **ON_VIT)


def mask2former():
    config = transformers.Mask2FormerConfig(
        backbone_config=swin(out_features=["stage1", *LAST_STAGES]),
        feature_size=32,
        mask_feature_size=32,
        hidden_dim=32,
        encoder_feedforward_dim=32,
        dim_feedforward=32,
        encoder_layers=2,
        decoder_layers=2,
        num_attention_heads=2,
        num_queries=10,
    )
    # The class with a head would need SciPy for its loss.
    return transformers.Mask2FormerModel(config)


def oneformer():
    config = transformers.OneFormerConfig(
        backbone_config=swin(out_features=["stage1", *LAST_STAGES]),
        conv_dim=32,
        mask_dim=32,
        hidden_dim=32,
        encoder_feedforward_dim=32,
        dim_feedforward=32,
        encoder_layers=1,
        decoder_layers=2,
        query_dec_layers=1,
        num_attention_heads=2,
        num_queries=10,
    )
    return transformers.OneFormerModel(config)


def _real_time(name, stages=LAST_STAGES, **options):
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_features=stages)
    sizes = {**REAL_TIME, "decoder_in_channels": [32] * 3, **options}
    return _detector(name, backbone_config=backbone, **sizes)


def rt_detr():
    return _real_time("RTDetr")


def rt_detr_v2():
    return _real_time("RTDetrV2")


def d_fine():
    """Its levels differ in their number of points."""
    return _real_time("DFine", decoder_n_points=[3, 6, 3])


def deimv2():
    return _real_time("Deimv2", decoder_n_points=[3, 6, 3])


def pp_doclayout_v2():
    order = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    classes = {"class_thresholds": [0.5, 0.5], "class_order": [0, 1]}
    return _real_time("PPDocLayoutV2", reading_order_config=order, **classes).model


def pp_doclayout_v3():
    masks = {"mask_feature_channels": [8, 8], "x4_feat_dim": 8, "num_prototypes": 4}
    return _real_time("PPDocLayoutV3", ["stage1", *LAST_STAGES], **masks).model


def pp_doclayout_v4():
    return _real_time("PPDocLayoutV4", hidden_size=32).model


# Each with the calls of the operator that it makes.
MODELS = {
    d_fine: 2,
    deformable_detr: 3,
    deimv2: 2,
    grounding_dino: 3,
    lw_detr: 2,
    mask2former: 2,
    mm_grounding_dino: 3,
    omdet_turbo: 2,
    oneformer: 1,
    pp_doclayout_v2: 2,
    pp_doclayout_v3: 2,
    pp_doclayout_v4: 2,
    rf_detr: 2,
    rt_detr: 2,
    rt_detr_v2: 2,
}
OUTPUTS = (
    "logits",
    "pred_boxes",
    "decoder_class_logits",
    "decoder_coord_logits",
    "last_hidden_state",
    "pixel_decoder_last_hidden_state",
    "transformer_decoder_last_hidden_state",
    "transformer_decoder_class_predictions",
    "transformer_decoder_mask_predictions",
)


def build(make):
    torch.manual_seed(0)
    return randomised(make().double())


def feed(model, images=2):
    pixels = torch.rand(images, 3, 128, 128, generator=torch.Generator().manual_seed(2))
    words = torch.tensor([[101, 7, 8, 1012, 102]] * images)
    inputs = {"pixel_values": pixels.to(model.dtype)}
    if "grounding" in model.config.model_type:
        inputs["input_ids"] = words
    elif model.config.model_type == "oneformer":
        inputs["task_inputs"] = torch.rand(images, model.config.task_seq_len).to(model.dtype)
    elif model.config.model_type == "omdet-turbo":
        for kind in ("classes", "tasks"):
            inputs |= {f"{kind}_input_ids": words, f"{kind}_attention_mask": words.sign()}
        inputs["classes_structure"] = torch.ones(images, dtype=torch.long)
    return inputs


def outputs_and_gradients(model, images=2):
    """By name: the predictions in training, and each parameter's gradient under a random loss."""
    torch.manual_seed(3)
    model = copy.deepcopy(model)  # OmDet-Turbo would keep part of its graph for the next call.
    outputs = model(**feed(model, images))
    # Grounding DINO pads its logits with -inf.
    outputs = {name: outputs[name].nan_to_num(neginf=0) for name in OUTPUTS if name in outputs}
    results = with_parameter_gradients(model, outputs)
    assert any("sampling_offsets" in name and results[name].any() for name in results)
    return results
