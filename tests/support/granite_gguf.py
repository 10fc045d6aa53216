"""Granite 4.0 350M, a small model that makes calls by itself, converted to GGUF on first use.

Its checkpoint is of the hybrid architecture, but has only attention layers and no experts: llama.cpp's `granite`.
"""

from pathlib import Path

from tests.support.gguf_models import _add_bpe, _add_shape, _converted, _read, _tensors
from tests.support.vocabularies import GRANITE


def granite_gguf(dtype: str = "float32") -> Path:
    """In float32, since a llama.cpp that is built for any x86 processor has no instructions for float16."""
    return _converted(GRANITE, "granite", _write_granite, dtype)


def _write_granite(gguf, writer, folder, dtype):
    config = _add_shape(writer, folder)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_attention_scale(config["attention_multiplier"])
    writer.add_embedding_scale(config["embedding_multiplier"])
    writer.add_residual_scale(config["residual_multiplier"])
    writer.add_logit_scale(config["logits_scaling"])
    _add_tokenizer(gguf, writer, folder, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GRANITE, config["num_hidden_layers"])
    for name, tensor in _tensors(folder, dtype):
        layer, _, part = name.partition(".shared_mlp.")
        if part == "input_linear.weight":
            middle = len(tensor) // 2
            tensors = {f"{layer}.mlp.gate_proj.weight": tensor[:middle], f"{layer}.mlp.up_proj.weight": tensor[middle:]}
        elif part:
            tensors = {f"{layer}.mlp.down_proj.weight": tensor}
        elif count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other, llama.cpp its adjacent pairs.
            tensors = {name: tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)}
        else:
            tensors = {name: tensor}
        for each, values in tensors.items():
            writer.add_tensor(names.get_name(each, try_suffixes=(".weight",)), values)


def _add_tokenizer(gguf, writer, folder, config):
    tokenizer = _read(folder, "tokenizer.json")
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {spelling: token["id"] for spelling, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED}
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[added[t]["special"]] if t in added else gguf.TokenType.NORMAL for t in tokens])
    _add_bpe(writer, tokenizer, config, "dbrx")
    writer.add_chat_template((folder / "chat_template.jinja").read_text("utf-8"))
