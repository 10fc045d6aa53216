"""SmolVLM 256M, a small model that can see, set to take one small tile of each image: all 17 are too slow for a CPU."""

import json
import shutil

from tests.support.gguf_models import _add_bpe, _converted, _read, _tensors, checkpoint_folder

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Half of its own. At a quarter it gets colours wrong.
_TILE = 256


def smolvlm_folder(folder):
    """The checkpoint for transformers."""
    for path in checkpoint_folder(SMOLVLM).iterdir():
        if path.suffix == ".json":
            shutil.copyfile(path, folder / path.name)
        else:
            (folder / path.name).symlink_to(path)
    settings = _read(folder, "preprocessor_config.json") | {"do_image_splitting": False, "size": {"longest_edge": 512}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def smolvlm_gguf():
    return _converted(SMOLVLM, "llama", _write_language_model, "float32")


def smolvlm_projector():
    return _converted(SMOLVLM, "clip", _write_projector, "float32", part="-projector")


def _write_language_model(gguf, writer, folder, dtype):
    config = _read(folder, "config.json")["text_config"] | _read(folder, "generation_config.json")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer.add_context_length(config["max_position_embeddings"])
    _add_blocks(writer, config)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])

    tokenizer = _read(folder, "tokenizer.json")
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | added
    tokens = sorted(ids, key=ids.get)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens])
    _add_bpe(writer, tokenizer, config, "smollm")
    writer.add_chat_template(_read(folder, "chat_template.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(folder, dtype):
        if name.startswith(("model.text_model.", "lm_head.")):
            if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                # transformers rotates a head's two halves against each other, llama.cpp its adjacent pairs.
                tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            writer.add_tensor(names.get_name(name.replace("text_model.", ""), try_suffixes=(".weight",)), tensor)


def _add_blocks(writer, config):
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])


def _write_projector(gguf, writer, folder, dtype):
    config, settings = _read(folder, "config.json"), _read(folder, "preprocessor_config.json")
    vision = config["vision_config"]
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config["scale_factor"])
    writer.add_vision_image_size(_TILE)
    writer.add_vision_preproc_image_size(_TILE)
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_image_mean(settings["image_mean"])
    writer.add_vision_image_std(settings["image_std"])
    writer.add_vision_use_gelu(True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    side, step = vision["image_size"] // vision["patch_size"], vision["image_size"] // _TILE
    for name, tensor in _tensors(folder, dtype):
        if name.startswith(("model.vision_model.", "model.connector.")):
            if "position_embedding" in name:
                tensor = tensor.reshape(side, side, -1)[::step, ::step].reshape(-1, tensor.shape[1])
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)
