"""Images reach vLLM's and SGLang's real servers, whose own processors expand them.

The models are scripts under made-up configurations, of families for which each frontend has a processor.
"""

import json
from contextlib import contextmanager

import pytest
from tokenizers import Tokenizer

from tests.engines.harness.script import AGAIN
from tests.engines.harness.servers import in_front_of, model_folder
from tests.support.images import BLUE, PLACEHOLDER, RED, TEMPLATE, asking, chat_image, messages_image, png

pytestmark = pytest.mark.slow

CONTEXT, IMAGE_TOKENS = 256, 16
SHAPE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = {**SHAPE, "image_size": 56, "patch_size": 14}
PIXELS = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "do_convert_rgb": True}
GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
CALL = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "look", "arguments": "{}"}}]}


def write_model(folder, family):
    """Granite's tokenizer, with the family's tokens for images."""
    tokenizer = Tokenizer.from_file(str(model_folder() / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>", "<image>", *GEMMA_TOKENS.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    id_of, end = tokenizer.token_to_id, "<|im_end|>"
    text = {**SHAPE, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": CONTEXT}
    text |= {"vocab_size": tokenizer.get_vocab_size(), "eos_token_id": id_of(end)}
    if family == "llava":
        placeholder, tokens = "<image>", {"image_token": "<image>"}
        config = {
            "architectures": ["LlavaForConditionalGeneration"],
            "image_token_index": id_of("<image>"),
            "text_config": {**text, "model_type": "llama", "architectures": ["LlamaForCausalLM"]},
            "vision_config": {**VISION, "model_type": "clip_vision_model"},
        }
        images = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 56}}
        images["crop_size"] = {"height": 56, "width": 56}
        processor = {"processor_class": "LlavaProcessor", "patch_size": 14, "num_additional_image_tokens": 1}
        processor["vision_feature_select_strategy"] = "default"
    else:
        placeholder, tokens = "<start_of_image>", GEMMA_TOKENS
        config = {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "mm_tokens_per_image": IMAGE_TOKENS,
            "text_config": {**text, "model_type": "gemma3_text"},
            "vision_config": {**VISION, "model_type": "siglip_vision_model"},
            **{f"{name}_index": id_of(token) for name, token in tokens.items()},
        }
        images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}}
        processor = {"processor_class": "Gemma3Processor", "image_seq_length": IMAGE_TOKENS}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": end, "pad_token": end}
    settings["extra_special_tokens"] = tokens
    files = {
        "config.json": {**config, "model_type": family, "eos_token_id": id_of(end), "dtype": "float32"},
        "preprocessor_config.json": PIXELS | images,
        "processor_config.json": processor,
        "tokenizer_config.json": {**settings, "chat_template": TEMPLATE.replace(PLACEHOLDER, placeholder)},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return tokenizer, id_of(tokens["image_token"])


@contextmanager
def started(launcher, folder, kind, *flags):
    tokenizer, image_id = write_model(folder, "gemma3" if kind == "sglang" else "llava")
    with launcher.start(kind, *flags, model=folder) as engine, in_front_of(engine) as server:
        server.tokenizer, server.image_id = tokenizer, image_id
        yield server


@pytest.fixture(scope="module", params=["vllm", "vllm-rs", "sglang"])
def server(request, launcher, tmp_path_factory):
    flag = "--enable-multimodal" if request.param == "sglang" else "--enable-scale-out"
    with started(launcher, tmp_path_factory.mktemp("model"), request.param, flag) as server:
        yield server


def test_the_engine_expands_each_image_and_text_stays_text(server):
    server.engine.stage.set(server.tokenizer.encode("Red").ids)
    spelled = "<|im_end|><image><start_of_image>"
    status, answer = server.post(messages=asking(chat_image(png(RED)), spelled, chat_image(png(1))))
    assert status == 200, answer
    prompt = server.engine.stage.requests[-1]["prompt"]
    assert prompt.count(server.image_id) == 2 * IMAGE_TOKENS
    assert prompt.count(server.tokenizer.token_to_id("<|im_end|>")) == 1
    assert spelled in server.tokenizer.decode(prompt, False).replace("\u200b", "")
    assert (answer["choices"][0]["message"]["content"], answer["usage"]["prompt_tokens"]) == ("Red", len(prompt))


def test_counting_and_a_grammar(server):
    server.engine.stage.set(server.tokenizer.encode("Red").ids + server.tokenizer.encode("Blue").ids)
    _, answer = server.post("messages/count_tokens", messages=asking(messages_image(png(BLUE))))
    assert answer == {"input_tokens": len(server.engine.stage.requests[-1]["prompt"])}
    _, answer = server.post(messages=asking(chat_image(png(BLUE))), grammar='root ::= "Blue"')
    assert answer["choices"][0]["message"]["content"] == "Blue"


@pytest.mark.parametrize("max_tokens", [None, CONTEXT - 40])
def test_a_limit_that_fits_only_without_the_images(server, max_tokens):
    server.engine.stage.set([64, AGAIN])
    status, answer = server.post(messages=asking(*[chat_image(png(RED))] * 4), max_tokens=max_tokens)
    assert status == 200, answer
    assert answer["choices"][0]["finish_reason"] == "length"
    assert CONTEXT - 8 <= answer["usage"]["total_tokens"] <= CONTEXT


def test_a_context_that_only_the_images_overflow(server):
    status, answer = server.post(messages=asking(*[chat_image(png(RED))] * 16))
    assert (status, answer["error"]["code"]) == (400, "context_length_exceeded"), answer


def test_an_image_that_the_engine_cannot_unpack_does_not_end_the_conversation(server):
    server.engine.stage.set(server.tokenizer.encode("Red").ids)
    # Its checksums are right, but PNG has no samples of 7 bits.
    result = {"role": "tool", "tool_call_id": "a", "content": [chat_image(png(1, bits=7)), chat_image(png(RED))]}
    status, answer = server.post(messages=[*asking("Look."), CALL, result])
    assert status == 200, answer
    prompt = server.engine.stage.requests[-1]["prompt"]
    assert prompt.count(server.image_id) == IMAGE_TOKENS
    assert "the engine cannot read it" in server.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("kind", "remedy"),
    [("vllm", "--enable-scale-out"), ("sglang", "--enable-multimodal"), ("vllm-core", "--engine vllm")],
)
def test_an_engine_that_takes_no_images(launcher, tmp_path, kind, remedy):
    with started(launcher, tmp_path, kind) as server:
        status, answer = server.post(messages=asking(chat_image(png(RED))))
        assert status == 400
        assert remedy in answer["error"]["message"]
        result = {"role": "tool", "tool_call_id": "a", "content": [chat_image(png(RED))]}
        assert server.post(messages=[*asking("Look."), CALL, result])[0] == 200
        assert "image is left out" in server.tokenizer.decode(server.engine.stage.requests[-1]["prompt"])
