import itertools
import pickle
import random
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

from tests.support.needs import need
from tests.support.vocabularies import (
    MULTILINGUAL,
    SMOLLM,
    hub_tokenizer,
    streamed,
    tokenizer_file,
    tokenizer_json,
    vocabulary_of,
    write_json,
)
from unspool import load_vocabulary
from unspool.decoding.ids import as_ids
from unspool.errors import InputError

T5 = "google-t5/t5-small"
START, END = 1, 2


@pytest.fixture(scope="module")
def smollm():
    return vocabulary_of(SMOLLM)


@pytest.fixture(scope="module")
def ids_of_bytes(smollm):
    single = {token[0]: id for id in range(len(smollm)) if len(token := smollm.token_bytes(id)) == 1}
    return lambda data: [single[byte] for byte in data]


def encode(text, repo_id=SMOLLM):
    return hub_tokenizer(repo_id).encode(text, add_special_tokens=False).ids


def test_a_character_comes_with_its_last_byte(smollm, ids_of_bytes):
    decoder = smollm.decoder()
    steps = [(decoder.step(id), decoder.pending) for id in ids_of_bytes("a🎉".encode())]
    assert steps == [("a", False), ("", True), ("", True), ("", True), ("🎉", False)]


def test_bytes_are_read_as_python_reads_them():
    gpt2 = vocabulary_of("openai-community/gpt2")
    ids = {gpt2.token_bytes(id)[0]: id for id in range(256)}
    edges = b"\x00\x7f\x80\x8f\x90\x9f\xa0\xbf\xc0\xc1\xc2\xdf\xe0\xe1\xed\xef\xf0\xf1\xf4\xf5\xff"
    rng = random.Random(3)
    for data in [*itertools.product(edges, repeat=3), *(rng.choices(edges, k=6) for _ in range(10_000))]:
        assert gpt2.decode([ids[byte] for byte in data]) == bytes(data).decode(errors="replace")


def test_finish_gives_up_on_a_character_and_starts_afresh(smollm, ids_of_bytes):
    decoder = smollm.decoder()
    assert decoder.feed(ids_of_bytes(b"a\xe4\xb8")) == "a"
    assert (decoder.finish(), decoder.finish(), decoder.pending) == ("\ufffd", "", False)
    assert decoder.feed(ids_of_bytes(b"\x96")) == "\ufffd"


def test_reset_drops_what_is_held(smollm, ids_of_bytes):
    decoder = smollm.decoder()
    decoder.feed(ids_of_bytes(b"\xe4\xb8"))
    decoder.reset()
    assert (decoder.pending, decoder.feed(encode("Hi")), decoder.finish()) == (False, "Hi", "")
    decoder.reset(ids_of_bytes(b"\xe4\xb8"))
    assert decoder.feed(ids_of_bytes(b"\x96")) == "世"


@pytest.mark.parametrize(
    ("output", "text"), [(b"\x96!", "世!"), (b"", ""), (b"a\x80", "a\ufffd"), (b"\xe4\xb8\x96\x80", "世\ufffd")]
)
def test_a_prompt_may_end_in_mid_character_and_none_of_it_is_sent(smollm, ids_of_bytes, output, text):
    assert streamed(smollm, ids_of_bytes(output), ids_of_bytes(b"x\xe4\xb8")) == text


def test_the_prompt_decides_the_leading_space():
    t5, word = vocabulary_of(T5), encode("world", T5)
    padding = [0] * 5000
    assert streamed(t5, word) == streamed(t5, word, padding) == "world"
    assert streamed(t5, word, word) == streamed(t5, word, word + padding) == " world"
    assert streamed(t5, word, padding, skip_special_tokens=False) == " world"


def test_only_the_end_of_a_long_prompt_is_read(smollm):
    assert streamed(smollm, encode("Hi"), [None] * 32_000 + encode("word " * 50)) == "Hi"


def test_clean_up_holds_a_space_until_the_next_character():
    t5 = vocabulary_of(T5)
    word, space, stop = (hub_tokenizer(T5).token_to_id(token) for token in ("▁world", "▁", "."))
    decoder = t5.decoder()
    steps = [(decoder.step(id), decoder.holding) for id in (word, space, stop, space)]
    assert steps == [("world", False), ("", True), (".", False), ("", True)]
    assert (decoder.pending, decoder.finish()) == (False, " ")
    assert streamed(t5, [word], [word, space]) == " world"
    assert streamed(t5, [], [word, space]) == ""


def test_ids_past_the_vocabulary_are_nothing(smollm, ids_of_bytes):
    first, *rest = ids_of_bytes("世".encode())
    assert smollm.decode([first, len(smollm), 10**30, *rest]) == "世"
    assert smollm.token_bytes(len(smollm)) == b""


def test_kept_special_tokens_come_at_the_end_of_their_own_step(smollm, ids_of_bytes):
    decoder = smollm.decoder(keep=frozenset({START}))
    assert [decoder.step(id) for id in (END, *ids_of_bytes(b"\xe4"), START)] == ["", "", "\ufffd<|im_start|>"]
    t5 = vocabulary_of(T5)
    decoder = t5.decoder(keep=t5.end_ids)
    assert [decoder.step(id) for id in (*encode("world", T5), hub_tokenizer(T5).token_to_id("▁"), 1)][-1] == " </s>"


def test_token_bytes_are_those_of_mid_text(smollm):
    assert (
        b"".join(map(smollm.token_bytes, encode(MULTILINGUAL + "<|im_end|>"))) == f"{MULTILINGUAL}<|im_end|>".encode()
    )
    assert vocabulary_of(T5).token_bytes(numpy.int32(encode("world", T5)[0])) == b" world"


@pytest.mark.parametrize(
    "form", [tuple, deque, iter, numpy.array, lambda ids: numpy.array([ids], "uint16"), lambda ids: [*numpy.array(ids)]]
)
def test_ids_in_any_form(smollm, form):
    ids = encode("héllo 世界")
    assert as_ids(form(ids)) == ids
    assert {type(id) for id in as_ids(form(ids))} == {int}
    assert smollm.decoder(form(ids[:-1])).feed(form(ids[-1:])) == "界"


@pytest.mark.slow
def test_tensors(smollm):
    ids = need("torch").tensor(encode("héllo 世界"))
    assert smollm.decode(ids) == smollm.decode(ids[None]) == streamed(smollm, ids) == "héllo 世界"
    assert streamed(smollm, ids[-1:, None], ids[None, :-1]) == "界"


def test_single_ids_and_plain_lists():
    ids = [1, 2]
    assert as_ids(ids) is ids
    assert as_ids(5) == as_ids(numpy.int64(5)) == as_ids(numpy.array(5)) == [5]


BAD_IDS = [
    -1,
    numpy.int64(-100),
    1.0,
    numpy.float32(1),
    True,
    numpy.True_,
    "1",
    b"1",
    None,
    {1},
    numpy.ones((2, 2), int),
]


@pytest.mark.parametrize("bad", BAD_IDS, ids=repr)
def test_a_bad_id_raises_and_changes_nothing(smollm, ids_of_bytes, bad):
    first, second, third = ids_of_bytes("世".encode())
    decoder = smollm.decoder()
    decoder.step(first)
    for call in (decoder.step, decoder.feed, decoder.reset, smollm.token_bytes, lambda id: decoder.feed([second, id])):
        with pytest.raises(InputError, match=r"cannot be negative|must be integers"):
            call(bad)
    assert decoder.feed([second, third]) == "世"


def test_a_vocabulary_is_read_only(smollm):
    with pytest.raises(AttributeError):
        smollm.end_ids = frozenset()
    with pytest.raises(TypeError):
        smollm.added_tokens["<x>"] = 1
    with pytest.raises(TypeError):
        smollm.checkpoint.chat_templates["default"] = ""


def test_threads_share_a_vocabulary(smollm):
    texts = [MULTILINGUAL[start:] * 5 for start in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda text: streamed(smollm, encode(text)), texts)) == texts


def test_a_vocabulary_is_the_same_in_another_process():
    t5 = vocabulary_of(T5)
    ids = encode("Well , it ' s over .", T5)
    program = (
        "import pickle, sys; from unspool import load_vocabulary;"
        f"v = pickle.load(sys.stdin.buffer); print(v.decode({ids}), v.checksum, load_vocabulary(sys.argv[1]).checksum);"
        "assert not {'numpy', 'tokenizers', 'huggingface_hub'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", program, tokenizer_file(T5)]
    output = subprocess.run(command, input=pickle.dumps(t5), capture_output=True, check=True).stdout.decode()
    assert output.strip() == f"Well, it's over. {t5.checksum} {t5.checksum}"
    assert pickle.loads(pickle.dumps(t5)).checkpoint == t5.checkpoint


def test_the_checksum_follows_what_decoding_depends_on(tmp_path):
    fuse = {"type": "Fuse"}
    documents = [
        tokenizer_json(["a", "b"], fuse, added=["<x>"]),
        tokenizer_json(["a", "c"], fuse, added=["<x>"]),
        tokenizer_json(["a", "b"], None, added=["<x>"]),
        tokenizer_json(["a", "b"], fuse, special=["<x>"]),
        tokenizer_json(["a", "b", "<x>"], fuse),
    ]
    checksums = [load_vocabulary(write_json(tmp_path / "file", document)).checksum for document in documents]
    assert len(set(checksums)) == len(documents)
