"""Where splintr encodes in place of `tokenizers`, the ids must be the same."""

import multiprocessing
import sys

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors

import unspool
from tests.support.needs import need
from tests.support.texts import awkward
from tests.support.vocabularies import GRANITE, MULTILINGUAL, SMOLLM, hub_tokenizer, vocabulary_of
from unspool import load_vocabulary
from unspool.model import renderer_of
from unspool.prompts.encoder import Encoder
from unspool.prompts.encoders.pre_tokenizers import PRE_TOKENIZERS

need("splintr")

# A text with any of these is left to `tokenizers`.
RECENT = "𠀀𐐀ʰ\ue000\u200c"


def copy_of(repo_id):
    return Tokenizer.from_str(hub_tokenizer(repo_id).to_str())


def assert_same(tokenizer, source=None, *, quick=True):
    """With `quick`, most of the texts must have gone through splintr, or the comparison would show nothing."""
    vocabulary = vocabulary_of(source) if source else load_vocabulary(tokenizer)
    encoder, added = Encoder(vocabulary, ()), list(vocabulary.added_tokens)[-6:]
    texts = [awkward(size, added, RECENT) for size in (*range(1, 200), 9000)]
    texts += [awkward(size) for size in range(1, 30)] + [MULTILINGUAL, "", " " * 5000, "a" * 5000, "7" * 5000]
    for text in texts:
        assert encoder.encode(text, framed=False) == tokenizer.encode(text, add_special_tokens=False).ids, text
    shortcut = encoder._encoder._shortcut
    taken = sum(shortcut.encode(text) is not None for text in texts) if shortcut else 0
    assert taken >= 200 if quick else taken == 0
    return encoder


@pytest.mark.parametrize("repo_id", [GRANITE, SMOLLM, "openai-community/gpt2"])
def test_real_tokenizers(repo_id):
    assert_same(hub_tokenizer(repo_id), repo_id)


@pytest.mark.slow
def test_every_character_of_the_first_two_planes():
    tokenizer = copy_of(GRANITE)
    tokenizer.normalizer = normalizers.NFC()
    encoder = assert_same(tokenizer)
    texts = [f"a{c}b {c}{c}1{c}\u0301{c}'s {c}\n" for c in map(chr, [*range(0xD800), *range(0xE000, 0x20000)])]
    expected = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    assert [
        text for text, its in zip(texts, expected, strict=True) if encoder.encode(text, framed=False) != its.ids
    ] == []


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen35", "gpt-4o", "tekken", "deepseek-v3", "kimi-k2"])
def test_the_ways_in_which_families_split_words(family):
    tokenizer, (splits, ignores_merges, _) = copy_of(GRANITE), PRE_TOKENIZERS[family]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.model.ignore_merges = ignores_merges
    assert_same(tokenizer)


def test_other_kinds_of_tokenizer_are_left_alone():
    stripping = copy_of(SMOLLM)
    stripping.add_tokens([AddedToken("<mask>", lstrip=True)])
    assert_same(stripping, quick=False)
    assert_same(hub_tokenizer("google-t5/t5-small"), "google-t5/t5-small", quick=False)


def test_a_file_that_frames_pads_and_truncates(tmp_path):
    tokenizer = copy_of(SMOLLM)
    tokenizer.add_tokens(["<late>"])
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
    saved = Tokenizer.from_str(tokenizer.to_str())
    saved.enable_padding(length=16)
    saved.enable_truncation(16)
    saved.save(str(tmp_path / "tokenizer.json"))
    encoder = assert_same(tokenizer, tmp_path)
    assert encoder.encode("a <late>", framed=True) == tokenizer.encode("a <late>").ids


def test_without_splintr(monkeypatch):
    monkeypatch.setitem(sys.modules, "splintr", None)
    assert_same(hub_tokenizer(SMOLLM), SMOLLM, quick=False)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_encode_a_long_text():
    model, text = unspool.load(SMOLLM), "word " * 5000
    expected = renderer_of(model).ids(text)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(renderer_of(model).ids(text) != expected)
    )
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
