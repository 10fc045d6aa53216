"""Two small models from the hub, converted to GGUF on first use and cached outside the checkout."""

import json
import os
import tempfile
from pathlib import Path

from tests.support.hub import hub_folder
from tests.support.needs import need

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

# Raise the number when the conversion changes.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "unspool-tests" / "gguf-2"


def checkpoint_folder(name: str) -> Path:
    """A hub model's configuration, tokenizer and weights."""
    return hub_folder(name, "*.json", "model.safetensors")


def smollm_gguf(dtype: str = "float16") -> Path:
    return _converted(SMOLLM, "llama", _write_llama, dtype)


def minilm_gguf() -> Path:
    return _converted(MINILM, "bert", _write_bert, "float32")


def _converted(name, architecture, write, dtype, part=""):
    path = CACHE / f"{name.split('/')[1]}{part}-{dtype}.gguf"
    if not path.exists():
        gguf = need("gguf")
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            partial = Path(scratch) / path.name
            writer = gguf.GGUFWriter(partial, architecture)
            writer.add_name(path.stem)
            write(gguf, writer, checkpoint_folder(name), dtype)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            partial.replace(path)
    return path


def _write_llama(gguf, writer, folder, dtype):
    config = _add_shape(writer, folder)
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)  # OpenVINO needs it
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_dimension_count(config["hidden_size"] // heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])

    _add_bpe(writer, _add_tokens(gguf, writer, folder, lambda token: token), config, "smollm")
    writer.add_chat_template(_read(folder, "tokenizer_config.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _tensors(folder, dtype):
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # transformers rotates a head's two halves against each other, llama.cpp its adjacent pairs.
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), tensor)


def _add_bpe(writer, tokenizer, config, pre_tokenizer):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_pad_token_id(config["pad_token_id"])
    writer.add_add_bos_token(False)


def _write_bert(gguf, writer, folder, dtype):
    config = _add_shape(writer, folder)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.MEAN)

    # WordPiece marks the pieces that continue a word, llama.cpp those that start one.
    tokenizer = _add_tokens(gguf, writer, folder, lambda token: token[2:] if token.startswith("##") else "▁" + token)
    ids = tokenizer["model"]["vocab"]
    writer.add_tokenizer_model("bert")
    writer.add_token_type_count(config["type_vocab_size"])
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in _tensors(folder, dtype):
        if not name.startswith("pooler."):
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), tensor)


def _add_shape(writer, folder):
    config = _read(folder, "config.json")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    return config


def _add_tokens(gguf, writer, folder, respell):
    tokenizer = _read(folder, "tokenizer.json")
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    writer.add_token_list([token if token in special else respell(token) for token in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    return tokenizer


def _tensors(folder, dtype):
    """The matrices in `dtype`, and the vectors in float32."""
    numpy, safetensors = need("numpy"), need("safetensors")
    for name, entry in sorted(safetensors.deserialize((folder / "model.safetensors").read_bytes())):
        if entry["dtype"] == "BF16":
            # NumPy has no bfloat16, which is the upper half of a float32.
            values = (numpy.frombuffer(entry["data"], "<u2").astype("<u4") << 16).view("<f4")
        elif entry["dtype"] == "F32":
            values = numpy.frombuffer(entry["data"], "<f4")
        else:
            continue
        yield name, values.reshape(entry["shape"]).astype(dtype if len(entry["shape"]) == 2 else "float32")


def _read(folder, name):
    return json.loads((folder / name).read_text("utf-8"))
