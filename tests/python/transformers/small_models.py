"""Whole models of transformers, small and with random weights."""

import torch
import transformers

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


def swin(**options):
    sizes = {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2}
    return transformers.SwinConfig(**sizes, **options)


def deformable_detr():
    backbone = transformers.ResNetConfig(**RESNET, out_features=LAST_STAGES)
    config = transformers.DeformableDetrConfig(backbone_config=backbone, **DETR)
    return transformers.DeformableDetrForObjectDetection(config)


def grounding_dino():
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 1100}
    config = transformers.GroundingDinoConfig(
        backbone_config=swin(out_features=LAST_STAGES),
        text_config=transformers.BertConfig(intermediate_size=16, **text),
        **DETR,
    )
    return transformers.GroundingDinoForObjectDetection(config)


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


def _real_time(model, config, **options):
    backbone = transformers.RTDetrResNetConfig(**RESNET, out_features=LAST_STAGES)
    sizes = {**REAL_TIME, "decoder_in_channels": [32] * 3, **options}
    return model(config(backbone_config=backbone, **sizes))


def rt_detr():
    return _real_time(transformers.RTDetrForObjectDetection, transformers.RTDetrConfig)


def rt_detr_v2():
    return _real_time(transformers.RTDetrV2ForObjectDetection, transformers.RTDetrV2Config)


def d_fine():
    """Its levels differ in their number of points."""
    classes = (transformers.DFineForObjectDetection, transformers.DFineConfig)
    return _real_time(*classes, decoder_n_points=[3, 6, 3])


# Each with the calls of the operator that it makes.
MODELS = {
    deformable_detr: 3,
    grounding_dino: 3,
    mask2former: 2,
    rt_detr: 2,
    rt_detr_v2: 2,
    d_fine: 2,
}


def build(make):
    torch.manual_seed(0)
    model = make().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            # Many start as zeros, or so small that a wrong sample would not show.
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def feed(model):
    pixels = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(2))
    if isinstance(model, transformers.GroundingDinoForObjectDetection):
        return {"pixel_values": pixels, "input_ids": torch.tensor([[101, 7, 8, 1012, 102]] * 2)}
    return {"pixel_values": pixels}


def outputs_and_gradients(model):
    """The predictions, and as one vector the gradients of all parameters under a random loss."""
    outputs = model(**feed(model))
    names = (
        "logits",
        "pred_boxes",
        "pixel_decoder_last_hidden_state",
        "transformer_decoder_last_hidden_state",
    )
    # Grounding DINO pads its logits with -inf.
    predictions = [outputs[name].nan_to_num(neginf=0) for name in names if name in outputs]
    generator = torch.Generator().manual_seed(1)
    loss = sum((each * torch.randn(each.shape, generator=generator)).sum() for each in predictions)
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    grads = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)

    def joined(part):
        return torch.cat([grad.flatten() for name, grad in zip(named, grads) if part in name])

    # The layers that feed the operator each count against their own magnitude too.
    parts = [joined(part) for part in ("", "sampling_offsets", "attention_weights")]
    assert all(part.any() for part in parts)
    return [*predictions, *parts]
