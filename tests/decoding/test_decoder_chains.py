"""Every decoder that a tokenizer.json can declare, alone and in random sequences, against `tokenizers`."""

import itertools
import random

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers

from tests.support.vocabularies import streamed, tokenizer_json, write_json
from unspool import load_vocabulary
from unspool.errors import LoadError

WORDS = [
    *("a", "b", "ab", "##a", "##", "#", "▁", "▁a", "▁▁b▁", " ", "  a ", ".", "'", "'s", "n't", "do", " do not", "?"),
    *("a</w>", "</w>", "a</w>b", "</", "w>", "<pad>", "|", "Ġa", "Ġ", "Ã", "©", "ä¸", "Ńx", "世", "é", "<0x", "<0xZZ>"),
]
# Only whole characters, since `tokenizers` spoils the valid ones in a run that has an invalid byte.
CHARACTERS = [["<0x20>"], ["<0x61>"], ["<0x23>"], ["<0xC3>", "<0xa9>"], ["<0xE2>", "<0x96>", "<0x81>"]]
TOKENS = [*WORDS, *itertools.chain(*CHARACTERS)]
SPECIAL, ADDED = ["<s>", "<｜end▁of▁text｜>"], ["<think>", "Ġü"]


def replace(old, new, kind="String"):
    return {"type": "Replace", "pattern": {kind: old}, "content": new}


def strip(start, stop):
    return {"type": "Strip", "content": " ", "start": start, "stop": stop}


def metaspace(scheme):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": True}


def sequence(*steps):
    return {"type": "Sequence", "decoders": list(steps)}


BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
BYTE_FALLBACK, FUSE = {"type": "ByteFallback"}, {"type": "Fuse"}
BPE = {"type": "BPEDecoder", "suffix": "</w>"}
CTC = {"type": "CTC", "pad_token": "<pad>", "word_delimiter_token": "|", "cleanup": True}
WORD_PIECE = {"type": "WordPiece", "prefix": "##", "cleanup": True}
LLAMA = sequence(replace("▁", " "), BYTE_FALLBACK, FUSE, strip(1, 0))
STEPS = [
    *(BYTE_LEVEL, BYTE_FALLBACK, FUSE, BPE, CTC, CTC | {"cleanup": False}, WORD_PIECE, WORD_PIECE | {"cleanup": False}),
    *(metaspace("always"), metaspace("first"), metaspace("never"), strip(1, 0), strip(2, 0), strip(0, 1), strip(1, 2)),
    *(replace("▁", " "), replace("▁", ""), replace("ab", "b"), replace("aa", "x"), replace(" +", "\\1", "Regex")),
]


def load(tmp_path, decoder):
    return load_vocabulary(write_json(tmp_path / "tokenizer.json", tokenizer_json(TOKENS, decoder, SPECIAL, ADDED)))


def compare(tmp_path, decoder, count):
    vocabulary = load(tmp_path, decoder)
    library = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    units = [[library.token_to_id(token) for token in unit] for unit in CHARACTERS]
    units += [[library.token_to_id(token)] for token in WORDS + SPECIAL + ADDED] + [[9999]]
    rng = random.Random(7)
    for _ in range(count):
        pool = rng.sample(units, 5)
        ids = [id for unit in rng.choices(pool, k=rng.randrange(1, 9)) for id in unit]
        skip = rng.random() < 0.5
        try:
            whole = library.decode(ids, skip)
        except BaseException as error:  # its Strip and BPEDecoder panic when too little is left
            if type(error).__name__ != "PanicException":
                raise
            continue
        assert streamed(vocabulary, ids, (), skip) == whole, (decoder, ids, skip)
        cut = rng.randrange(len(ids))
        prompt_text = vocabulary.decode(ids[:cut], skip)
        if whole.startswith(prompt_text) and "\ufffd" not in prompt_text and decoder in (None, LLAMA, *STEPS):
            assert prompt_text + streamed(vocabulary, ids[cut:], ids[:cut], skip) == whole, (decoder, ids, cut, skip)


@pytest.mark.parametrize("decoder", [None, LLAMA, sequence(), sequence(sequence(BYTE_FALLBACK), BPE | FUSE), *STEPS])
def test_one_decoder(tmp_path, decoder):
    compare(tmp_path, decoder, 500)


def test_random_sequences_of_decoders(tmp_path):
    rng = random.Random(11)
    compared = 0
    for _ in range(400):
        steps = rng.choices([*STEPS, BYTE_FALLBACK, BYTE_FALLBACK, FUSE, FUSE], k=rng.randrange(2, 5))
        try:
            compare(tmp_path, sequence(*steps), 40)
            compared += 1
        except LoadError as error:
            assert "cannot stream" in str(error)
    assert compared > 250


@pytest.mark.parametrize(
    ("decoder", "named"),
    [
        (sequence(FUSE, replace("a+", "b", "Regex")), "Replace with a regular expression"),
        (sequence(FUSE, BYTE_LEVEL), "ByteLevel after tokens have been joined"),
        (sequence(BYTE_LEVEL, BYTE_FALLBACK), "ByteFallback after tokens have been joined"),
        (sequence(WORD_PIECE, CTC), "CTC after WordPiece"),
        (replace(r"\p{L}", "", "Regex"), "which Python cannot run"),
        ({"type": "Rot13"}, "Rot13"),
    ],
)
def test_what_cannot_be_streamed_is_refused_by_name(tmp_path, decoder, named):
    with pytest.raises(LoadError, match=named):
        load(tmp_path, decoder)


@pytest.mark.parametrize(("add_prefix_space", "text"), [(True, "a a"), (False, " a a")])
def test_an_older_metaspace(tmp_path, add_prefix_space, text):
    vocabulary = load(tmp_path, {"type": "Metaspace", "replacement": "▁", "add_prefix_space": add_prefix_space})
    assert vocabulary.decode([TOKENS.index("▁a")] * 2) == text


@pytest.mark.parametrize(
    "steps",
    [
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")],
        [normalizers.NFKD(), normalizers.StripAccents(), normalizers.Lowercase(), normalizers.Strip()],
        [normalizers.BertNormalizer()],
        [normalizers.BertNormalizer(lowercase=False)],
    ],
)
def test_added_tokens_that_are_normalized(tmp_path, steps):
    load(tmp_path, LLAMA)
    library = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    library.normalizer = normalizers.Sequence(steps)
    library.add_tokens([AddedToken("<Ré ½> ", normalized=True), AddedToken("<Ré>", normalized=False)])
    library.add_special_tokens([AddedToken("<End>", normalized=True)])
    vocabulary = load_vocabulary(library)
    ids = [0, *(vocabulary.added_tokens[text] for text in ("<Ré ½> ", "<Ré>", "<End>"))]
    assert vocabulary.decode(ids, False) == library.decode(ids, False)
    # `tokenizers` fails to skip a special token that its normalizer changes.
    assert vocabulary.decode(ids) == library.decode(ids[:-1])


def test_an_invalid_byte_does_not_spoil_its_neighbours(tmp_path):
    ids = [TOKENS.index(token) for token in ("<0xC3>", "<0xa9>", "<0xE2>", "<0x96>", "<0x61>", "<0x81>")]
    assert load(tmp_path, LLAMA).decode(ids) == "é\ufffd\ufffda\ufffd"


@pytest.mark.parametrize(
    ("decoder", "tokens", "steps"),
    [
        (BPE, ["a", "a</w>", "b", "a</w>"], ["a", "a", " b", "a", ""]),
        (sequence(FUSE, replace("ab", "x")), ["b", "a", "a", "b", "a"], ["b", "", "a", "x", "", "a"]),
        (sequence(FUSE, strip(0, 1)), ["a", " ", " ", "b", " "], ["a", "", " ", " b", "", ""]),
        (sequence(BYTE_FALLBACK, metaspace("always")), ["a", *CHARACTERS[-1], "b"], ["a", "", "", " ", "b", ""]),
    ],
)
def test_text_is_held_only_while_it_could_change(tmp_path, decoder, tokens, steps):
    stream = load(tmp_path, decoder).decoder()
    assert [*(stream.step(TOKENS.index(token)) for token in tokens), stream.finish()] == steps
