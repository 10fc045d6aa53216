"""Every real tokenizer against its own library."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest

from tests.support.needs import need
from tests.support.vocabularies import (
    MULTILINGUAL,
    SMOLLM,
    hub_tokenizer,
    llama_file,
    mistral_file,
    streamed,
    tokenizer_file,
    vocabulary_of,
)
from unspool import Vocabulary, load_vocabulary

T5 = "google-t5/t5-small"
HUB = [
    SMOLLM,
    "openai-community/gpt2",
    "FacebookAI/roberta-base",
    "openai/whisper-tiny",
    "FacebookAI/xlm-roberta-base",
    "google-bert/bert-base-uncased",
]
SENTENCEPIECE = [
    "tokenizer.model.v1",
    "mistral_instruct_tokenizer_240216.model.v2",
    "mistral_instruct_tokenizer_240323.model.v3",
    "mistral_instruct_tokenizer_241114.model.v7",
    "mistral_instruct_tokenizer_241114.model.v7m1",
]


@dataclass
class Pair:
    vocabulary: Vocabulary
    size: int
    encode: Callable
    decode: Callable  # (ids, skip_special_tokens)


def with_tokenizers(repo_id):
    library = hub_tokenizer(repo_id)
    return Pair(vocabulary_of(repo_id), library.get_vocab_size(), lambda text: library.encode(text).ids, library.decode)


def with_transformers(repo_id):
    library = need("transformers").AutoTokenizer.from_pretrained(repo_id)
    assert library.clean_up_tokenization_spaces
    return Pair(vocabulary_of(repo_id), len(library), library.encode, library.decode)


def with_sentencepiece(path, live=False):
    library = need("sentencepiece").SentencePieceProcessor(model_file=str(path))
    # sentencepiece always skips control pieces. To see them, have it decode a model in which they are ordinary.
    data = library.serialized_model_proto()
    assert data.count(b"\0\0\0\0\x18\x03") == sum(map(library.is_control, range(len(library))))
    keeping = type(library)(model_proto=data.replace(b"\0\0\0\0\x18\x03", b"\0\0\0\0\x18\x04"))
    vocabulary = load_vocabulary(library if live else path)
    return Pair(vocabulary, len(library), library.encode, lambda ids, skip: (library if skip else keeping).decode(ids))


def with_hub_sentencepiece(repo_id, name):
    return with_sentencepiece(need("huggingface_hub").hf_hub_download(repo_id, name), live=True)


def with_tekken(name):
    tekken = need("mistral_common.tokens.tokenizers.tekken")
    library = tekken.Tekkenizer.from_file(mistral_file(name))
    policies = {True: tekken.SpecialTokenPolicy.IGNORE, False: tekken.SpecialTokenPolicy.KEEP}
    return Pair(
        vocabulary_of(mistral_file(name)),
        library.n_words,
        lambda text: library.encode(text, bos=True, eos=True),
        lambda ids, skip: library.decode(ids, policies[skip]),
    )


def with_tiktoken(generation, live):
    library = need(f"llama_models.{generation}.tokenizer").Tokenizer(llama_file(generation))
    special_ids = set(library.special_tokens.values())
    return Pair(
        load_vocabulary(library.model if live else llama_file(generation)),
        library.n_words if live else min(special_ids),
        lambda text: library.encode(text, bos=live, eos=live),
        lambda ids, skip: library.decode([id for id in ids if not (skip and id in special_ids)]),
    )


PAIRS = {
    **{repo_id: functools.partial(with_tokenizers, repo_id) for repo_id in HUB},
    T5: lambda: with_transformers(T5),
    **{name: lambda name=name: with_sentencepiece(mistral_file(name)) for name in SENTENCEPIECE},
    "t5 spiece.model": lambda: with_hub_sentencepiece(T5, "spiece.model"),
    "tekken_240718.json": lambda: with_tekken("tekken_240718.json"),
    "tekken_240911.json": lambda: with_tekken("tekken_240911.json"),
    "llama3 ranks": lambda: with_tiktoken("llama3", live=False),
    "llama4 ranks": lambda: with_tiktoken("llama4", live=False),
    "llama3 live": lambda: with_tiktoken("llama3", live=True),
}
# One of each kind runs every time.
QUICK = {SMOLLM, "google-bert/bert-base-uncased", SENTENCEPIECE[2], "t5 spiece.model", "llama3 ranks"}


@pytest.fixture(scope="module", params=[pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in PAIRS])
def pair(request):
    return PAIRS[request.param]()


def random_sequences(pair):
    """Uniform ids seldom meet a rule, so most come from those that do: specials, bytes, spaces and punctuation."""
    rng = random.Random(5)
    tokens = [pair.vocabulary.token_bytes(id) for id in range(pair.size)]
    pools = [
        range(pair.size),
        sorted(pair.vocabulary.special_ids) or [0],
        [id for id, token in enumerate(tokens) if len(token) < 3 and not token.isascii()] or [0],
        [id for id, token in enumerate(tokens) if not token.strip(b" .,?!'") or token in (b"s", b" n", b"t", b"ve")],
        pair.encode(MULTILINGUAL),
    ]
    return [[rng.choice(rng.choice(pools)) for _ in range(rng.randrange(12))] for _ in range(2000)]


def test_it_has_every_token(pair):
    assert len(pair.vocabulary) == pair.size


@pytest.mark.parametrize("skip", [True, False], ids=["skipped", "kept"])
def test_random_ids(pair, skip):
    for ids in random_sequences(pair):
        assert streamed(pair.vocabulary, ids, (), skip) == pair.decode(ids, skip), ids


@pytest.mark.parametrize("skip", [True, False], ids=["skipped", "kept"])
def test_real_text_with_the_prompt_cut_at_every_token(pair, skip):
    ids = pair.encode(MULTILINGUAL)
    whole = pair.decode(ids, skip)
    assert "\ufffd" not in whole
    assert pair.vocabulary.decode(ids, skip) == whole
    for cut in range(len(ids) + 1):
        prompt_text = pair.decode(ids[:cut], skip).rstrip("\ufffd")
        output = streamed(pair.vocabulary, ids[cut:], ids[:cut], skip)
        if whole.startswith(prompt_text):
            assert prompt_text + output == whole, cut
        else:  # the clean-up took spaces out of the prompt's end
            assert whole.endswith(output)
            assert whole.removesuffix(output).replace(" ", "") == prompt_text.replace(" ", "")


def test_clean_up_comes_from_the_config_beside_the_file(tmp_path):
    (tmp_path / "tokenizer.json").write_bytes(tokenizer_file(T5).read_bytes())
    ids = hub_tokenizer(T5).encode("Well , it ' s over .").ids
    assert load_vocabulary(tmp_path).decode(ids) == hub_tokenizer(T5).decode(ids) == "Well , it ' s over ."
    assert vocabulary_of(T5).decode(ids) == "Well, it's over."
