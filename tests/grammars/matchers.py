"""The engines' own matchers, on a made-up vocabulary in which a random walk soon meets every marker and half of one."""

import ctypes
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models

import unspool
from tests.support.needs import lacking, need

EOS = "<|the_end|>"
SPECIAL = ["<|reserved_7|>", "<image>", "[INST]"]
CLOSERS = ['"', "'", "}", "]", ")", '"}', '",', ",", "\n"]
SCRAPS = ["<", "</", ">", "[", "{", "(", "\\", "\\n", "\\u", "`", "```", " ", "0", "1", "9", ".", "-", "é", "東", "🦀"]
_TAG = re.compile(r"\]<\]minimax\[>\[|｜[A-Z]{4}｜|<\|\"\|>|<[^<>{}\s]+>|\[/?[A-Z_ ]{3,}\]")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_SHOWN = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + index) for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


def _words(format):
    return sorted(
        {word for marker in (*format.markers, *format.end) for word in re.split(r"\s|\{\w+\}", marker) if word}
    )


def _pieces(format):
    cut = [(word[:size], word[size:]) for word in _words(format) for size in {len(word) // 2, len(word) - 1, 1}]
    return sorted({piece for pair in cut for piece in pair if piece})


class World:
    """A vocabulary for some formats. With `tokens`, their tags are tokens; otherwise they are spelled out."""

    def __init__(self, formats, tokens, names=(), special=True):
        markers = [marker for format in formats for marker in (*format.markers, *format.end)]
        tags = sorted({tag for marker in markers for tag in _TAG.findall(marker)}) if tokens else []
        added = list(dict.fromkeys([EOS, *SPECIAL, *tags]))
        texts = [*CLOSERS, *SCRAPS, *names, *(each for format in formats for each in _words(format) + _pieces(format))]
        texts += [char for marker in markers for char in marker]
        ordinary = [text.encode() for text in texts if not any(tag in text for tag in added)]
        self.tokens = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *ordinary]))
        self.shown = ["".join(_SHOWN[byte] for byte in token) for token in self.tokens]
        self.added = {text: index for index, text in enumerate(added, len(self.tokens))}
        self.tokens += [text.encode() for text in added]
        self.eos, self.names = self.added[EOS], names
        tokenizer = Tokenizer(models.WordLevel({text: index for index, text in enumerate(self.shown)}, self.shown[0]))
        tokenizer.decoder = decoders.ByteLevel()
        is_special = {text: special or text in (EOS, *SPECIAL) for text in added}
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=is_special[text]) for text in added])
        self.vocabulary = unspool.load_vocabulary(tokenizer)

    def model(self, format):
        return unspool.Model(self.vocabulary, unspool.get_format(format, unspool.Format(end=[EOS])))

    def with_end_ids(self, ids):
        kind, (rules, added, _, *rest) = self.vocabulary.__reduce__()
        return kind(rules, added, ids, *rest)

    def encode(self, text):
        """Tags as their tokens, and all else byte by byte."""
        parts = re.split(f"({'|'.join(map(re.escape, sorted(self.added, key=len, reverse=True)))})", text)
        return [token for part in parts for token in ([self.added[part]] if part in self.added else part.encode())]

    def text(self, ids):
        return b"".join(self.tokens[token] for token in ids).decode(errors="replace")

    def weights(self, format, specials=True):
        """Whatever closes something is likely, so that walks end. Without `specials`, only EOS ends the turn."""
        own = {tag for marker in (*format.markers, *format.end) for tag in _TAG.findall(marker)}
        by_text = dict.fromkeys(map(chr, range(128)), 0.3) | dict.fromkeys([*SCRAPS, *self.names, *_pieces(format)], 2)
        by_text |= dict.fromkeys([*SPECIAL, EOS], 8) | dict.fromkeys([*CLOSERS, *_words(format), *own], 20)
        if not specials:
            by_text |= dict.fromkeys([*SPECIAL, *(end.strip() for end in format.end)], 1e-9)
        return numpy.array([by_text.get(token.decode(errors="replace"), 0.01) for token in self.tokens])


class Llguidance:
    def __init__(self, world):
        self._library = library = need("llguidance")

        class Tokens:
            eos_token_id, bos_token_id, tokens = world.eos, None, world.tokens
            special_token_ids = tuple(world.added.values())

            def __call__(self, text):
                return list(text)

        self._world, self._tokenizer = world, library.LLTokenizer(library.TokenizerWrapper(Tokens()))

    def load(self, grammar):
        self._start = self._library.LLMatcher(self._tokenizer, grammar.lark(), log_level=0)
        assert not self._start.is_error(), self._start.get_error().partition("\n")[0]
        return self

    def reset(self):
        self._matcher = self._start.deep_copy()

    def allowed(self):
        mask = numpy.frombuffer(self._matcher.compute_logit_bias(), numpy.uint8) > 0
        assert not self._matcher.is_error(), self._matcher.get_error().partition("\n")[0]
        return mask

    def accept(self, token):
        return self._matcher.consume_token(token)


class Xgrammar:
    def __init__(self, world):
        self._library = library = need("xgrammar")
        tokens = library.TokenizerInfo(world.tokens, library.VocabType.RAW, stop_token_ids=[world.eos])
        self._compiler = library.GrammarCompiler(tokens, max_threads=1)
        self._size, self._mask = len(world.tokens), library.allocate_token_bitmask(1, len(world.tokens))

    def load(self, grammar):
        self._compiled = self._compiler.compile_structural_tag(grammar.structural_tag())
        return self

    def reset(self):
        self._matcher = self._library.GrammarMatcher(self._compiled)

    def allowed(self):
        self._matcher.fill_next_token_bitmask(self._mask)
        return numpy.unpackbits(self._mask.numpy().view(numpy.uint8), bitorder="little")[: self._size] > 0

    def accept(self, token):
        return self._matcher.accept_token(token)


class _Candidates(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_size_t),
        ("selected", ctypes.c_int64),
        ("sorted", ctypes.c_bool),
    )


class _ModelParameters(ctypes.Structure):
    """Only handed back to the library, so it just has to be large enough."""

    _fields_ = (("opaque", ctypes.c_uint64 * 32),)


_CANDIDATE = numpy.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
_IGNORE_LOG = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *line: None)


@cache
def _libllama():
    """The library that the llama-server on PATH is built on."""
    server = shutil.which("llama-server")
    folders = [Path(server).resolve().parent / place for place in (".", "../lib")] if server else []
    paths = [path for folder in folders for path in sorted(folder.glob("libllama.*"))]
    if not paths:
        lacking("llama-server is not on PATH, with libllama beside it")
    library, pointer, text = ctypes.CDLL(paths[0]), ctypes.c_void_p, ctypes.c_char_p
    for name, result, *arguments in [
        ("llama_model_default_params", _ModelParameters),
        ("llama_model_load_from_file", pointer, text, _ModelParameters),
        ("llama_model_get_vocab", pointer, pointer),
        ("llama_sampler_init_grammar", pointer, pointer, text, text),
        ("llama_sampler_clone", pointer, pointer),
        ("llama_sampler_apply", None, pointer, pointer),
        ("llama_sampler_accept", None, pointer, ctypes.c_int32),
        ("llama_sampler_free", None, pointer),
    ]:
        getattr(library, name).restype, getattr(library, name).argtypes = result, arguments
    library.llama_log_set(_IGNORE_LOG, None)
    library.llama_backend_init()
    return library


class LlamaCpp:
    """llama.cpp's own grammar sampler, over the vocabulary of a model that has no weights to speak of."""

    def __init__(self, world):
        self._library = library = _libllama()
        with tempfile.TemporaryDirectory() as folder:
            _write_blank_model(path := Path(folder, "blank.gguf"), world)
            model = library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
        assert model
        self._vocabulary, self._size = library.llama_model_get_vocab(model), len(world.tokens)
        self._start = self._sampler = None

    def load(self, grammar):
        self._library.llama_sampler_free(self._start)
        self._start = self._library.llama_sampler_init_grammar(self._vocabulary, grammar.gbnf().encode(), b"root")
        assert self._start, "llama.cpp cannot load the grammar"
        return self

    def reset(self):
        self._library.llama_sampler_free(self._sampler)
        self._sampler = self._library.llama_sampler_clone(self._start)

    def allowed(self):
        return self._allows(range(self._size))

    def accept(self, token):
        if is_allowed := self._allows([token])[0]:
            self._library.llama_sampler_accept(self._sampler, token)
        return is_allowed

    def _allows(self, tokens):
        table = numpy.zeros(len(tokens), _CANDIDATE)
        table["id"] = tokens
        self._library.llama_sampler_apply(self._sampler, ctypes.byref(_Candidates(table.ctypes.data, len(tokens), -1)))
        return table["logit"] == 0


ENGINES = [Llguidance, Xgrammar, LlamaCpp]
# The other two take seconds to import or to set up.
each_engine = pytest.mark.parametrize(
    "engine", [Llguidance, *(pytest.param(engine, marks=pytest.mark.slow) for engine in ENGINES[1:])]
)


def walk(matcher, world, weights, rng, longest=600):
    """Random ids under the matcher's mask, and whether they came to an end."""
    matcher.reset()
    ids = []
    while len(ids) < longest and ids[-1:] != [world.eos]:
        sums = (weights * matcher.allowed()).cumsum()
        assert sums[-1], f"no token can follow {world.text(ids)!r}"
        ids.append(int(sums.searchsorted(rng.random() * sums[-1], "right")))
        assert matcher.accept(ids[-1])
    return ids, ids[-1] == world.eos


def refusal(matcher, world, ids):
    """The text up to the first token that the matcher refuses; None if it admits them all, and then the end."""
    matcher.reset()
    for index, token in enumerate([*ids, world.eos]):
        if not matcher.accept(token):
            return world.text([*ids, world.eos][: index + 1])
    return None


def _write_blank_model(path, world, width=32):
    gguf = need("gguf")
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_block_count(1)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("default")
    # llama.cpp takes some spellings, such as `<|call|>`, for end tokens whatever the model says.
    writer.add_token_list([*world.shown, *(f"{text} " for text in world.added)])
    writer.add_token_types([gguf.TokenType.NORMAL] * len(world.shown) + [gguf.TokenType.CONTROL] * len(world.added))
    writer.add_token_merges(["< /"])
    writer.add_eos_token_id(world.eos)
    shapes = {"token_embd": (len(world.tokens), width)}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (width,))
    matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name, shape in (shapes | {f"blk.0.{name}": (width, width) for name in matrices}).items():
        writer.add_tensor(f"{name}.weight", numpy.zeros(shape, "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
