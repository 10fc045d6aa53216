"""Real chat templates, each as a model whose tokens are the bytes and the template's own tags."""

import re
from functools import cache

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import unspool
from tests.support.vocabularies import llama_cpp_files, package_files, write_json
from unspool.derivation.derive import examine
from unspool.templates import ChatTemplate

BOS, EOS = "<|bos|>", "<|eos|>"
_TAG = re.compile(r"<[|｜][^<>\s{}'\"]{1,40}>|<\w{1,30}\|>|</?(?:think|tool_call|\w+_turn)>|\[/?[A-Z_]{4,24}\]")


@cache
def package_templates(package, left_out="$^"):
    """Each distinct template of "trl" or "llama.cpp", with its file's name."""
    folder = package_files("trl==1.20.0", "/chat_templates/") if package == "trl" else llama_cpp_files()
    paths = sorted(path for path in folder.glob("*.jinja") if not re.search(f"_training|{left_out}", path.name))
    return list({path.read_text("utf-8"): path.name for path in paths}.items())


def _ends(source):
    return [end.strip() for end in examine(ChatTemplate(source, BOS, EOS)).format.end]


def model_of(source, folder):
    """The model, and its tokenizer."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted({BOS, EOS, *_TAG.findall(source), *_ends(source)}))
    write_json(folder / "tokenizer_config.json", {"bos_token": BOS, "eos_token": EOS, "chat_template": source})
    tokenizer.save(str(folder / "tokenizer.json"))
    return unspool.load(folder), tokenizer
