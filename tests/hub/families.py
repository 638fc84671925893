"""keras-hub's families, small and untrained."""

import importlib

import numpy as np

VOCABULARY = 60
LLAMA = {
    "vocabulary_size": VOCABULARY,
    "num_layers": 2,
    "num_query_heads": 4,
    "num_key_value_heads": 2,
    "hidden_dim": 16,
    "intermediate_dim": 24,
}
GPT = {
    "vocabulary_size": VOCABULARY,
    "num_layers": 2,
    "num_heads": 2,
    "hidden_dim": 16,
    "intermediate_dim": 24,
}
BERT = GPT | {"num_layers": 1, "max_sequence_length": 40}
# Windows so short that the tests cross them.
GEMMA = LLAMA | {"head_dim": 6, "use_sliding_window_attention": True, "sliding_window_size": 4}

# By the start of its classes' names: the backbone's arguments.
LANGUAGE_MODELS = {
    "GPT2": GPT | {"max_sequence_length": 40},
    "Llama": LLAMA,
    "Llama3": LLAMA,
    "Qwen": LLAMA,
    "Qwen3": LLAMA | {"head_dim": 6},
    "Gemma": GEMMA | {"final_logit_soft_cap": 30, "attention_logit_soft_cap": 50},
    "Gemma3": GEMMA | {"image_size": None, "use_query_key_norm": True},
    "Mistral": LLAMA,
    "Phi3": LLAMA,
    "OPT": GPT | {"max_sequence_length": 40},
    "Bloom": GPT,
    "Falcon": {k.replace("num_heads", "num_attention_heads"): v for k, v in GPT.items()},
    "GPTNeoX": GPT,
    "Mixtral": LLAMA | {"num_experts": 3},
}
ENCODERS = {
    "Bert": BERT,
    "DistilBert": BERT,
    "Roberta": BERT,
    "XLMRoberta": BERT,
    "Albert": BERT | {"embedding_dim": 8},
    "DebertaV3": BERT | {"bucket_size": 8},
}

# Those that are exported as a backbone.
BACKBONES = {
    "Electra": {k.replace("vocabulary", "vocab"): v for k, v in BERT.items()}
    | {"embedding_dim": 8},
    "FNet": {k: v for k, v in BERT.items() if k != "num_heads"},
    "RoformerV2": GPT | {"num_layers": 1, "head_size": 8},
    "ESM": GPT | {"num_layers": 1},
    "T5": GPT | {"num_layers": 1},
    "Bart": BERT,
    "GPTNeoX": GPT | {"num_layers": 1},
    "RWKV7": {
        "hidden_size": 8,
        "head_size": 4,
        "num_layers": 1,
        "vocabulary_size": VOCABULARY,
        "intermediate_dim": 8,
        **dict.fromkeys(("gate_lora", "mv_lora", "aaa_lora", "decay_lora"), 4),
    },
    "Qwen3_5": LLAMA
    | {
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
    },
    "ViT": {
        "image_shape": (16, 16, 3),
        "patch_size": 8,
        "num_layers": 1,
        "num_heads": 2,
        "hidden_dim": 8,
        "mlp_dim": 8,
    },
    "DeiT": {
        "image_shape": (16, 16, 3),
        "patch_size": 8,
        "num_layers": 1,
        "num_heads": 2,
        "hidden_dim": 8,
        "intermediate_dim": 8,
    },
    "DenseNet": {"stackwise_num_repeats": [1, 1], "growth_rate": 4},
    "VGG": {"stackwise_num_repeats": [1, 1], "stackwise_num_filters": [4, 4]},
}


def hub():
    return importlib.import_module("keras_hub")


def shaken(model):
    """With weights large enough for attention to matter, and no bias or scale at its start."""
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign_add(0.2 * rng.standard_normal(weight.shape))
    return model


def backbone(name):
    arguments = (LANGUAGE_MODELS | ENCODERS | BACKBONES)[name]
    model = getattr(hub().models, f"{name}Backbone")(**arguments)
    return model if name in BACKBONES else shaken(model)


def language_model(name):
    return getattr(hub().models, f"{name}CausalLM")(backbone=backbone(name), preprocessor=None)


def resnet():
    return hub().models.ResNetBackbone(
        [64], [3], [64, 8, 8, 8], [1] * 4, [1, 2, 2, 2], "basic_block", image_shape=(None, None, 3)
    )


def retinanet():
    models = hub().models
    features = models.RetinaNetBackbone(resnet(), 3, 4, use_p5=True, image_shape=(32, 32, 3))
    model = models.RetinaNetObjectDetector(features, 3, "yxyx")
    model.prediction_decoder = hub().layers.NonMaxSuppression("yxyx", True, 0.5, 0.0101, 10)
    return model


def d_fine():
    models = hub().models
    stages = [[8, 8, 16, 1, 1, 3], [16, 8, 16, 1, 1, 3]]
    features = models.HGNetV2Backbone(
        stem_channels=[3, 8, 8],
        stackwise_stage_filters=stages,
        apply_downsample=[False, True],
        use_lightweight_conv_block=[False, False],
        depths=[1, 1],
        hidden_sizes=[16, 16],
        embedding_size=8,
        use_learnable_affine_block=True,
        hidden_act="relu",
        image_shape=(None, None, 3),
        out_features=["stage1", "stage2"],
    )
    network = models.DFineBackbone(
        backbone=features,
        decoder_in_channels=[16, 16],
        encoder_hidden_dim=16,
        num_labels=3,
        num_denoising=0,
        learn_initial_query=False,
        num_queries=12,
        anchor_image_size=(32, 32),
        feat_strides=[4, 8],
        num_feature_levels=2,
        hidden_dim=16,
        encoder_in_channels=[16, 16],
        encode_proj_layers=[1],
        num_attention_heads=2,
        encoder_ffn_dim=16,
        num_encoder_layers=1,
        hidden_expansion=0.5,
        depth_multiplier=0.5,
        eval_idx=-1,
        num_decoder_layers=1,
        decoder_attention_heads=2,
        decoder_ffn_dim=16,
        decoder_n_points=[2, 2],
        lqe_hidden_dim=8,
        num_lqe_layers=2,
        out_features=["stage1", "stage2"],
        image_shape=(32, 32, 3),
    )
    model = models.DFineObjectDetector(network, 3, "yxyx")
    model.prediction_decoder = hub().layers.NonMaxSuppression("yxyx", True, 0.5, 0.05, 10)
    return model


def sam():
    models, layers = hub().models, hub().layers
    encoder = models.ViTDetBackbone(8, 1, 8, 2, [0], (64, 64, 3), 16, 8, window_size=2)
    prompts = layers.SAMPromptEncoder(
        hidden_size=8, image_embedding_size=(4, 4), input_image_size=(64, 64), mask_in_channels=4
    )
    decoder = layers.SAMMaskDecoder(
        num_layers=1, hidden_size=8, intermediate_dim=8, num_heads=2, embedding_dim=8
    )
    return models.SAMImageSegmenter(models.SAMBackbone(encoder, prompts, decoder))
