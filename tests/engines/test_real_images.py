"""The real SmolVLM through `unspool serve`, on the embedded engine and on a real llama-server."""

import io
import json

import openai
import pytest

import unspool
from tests.engines.test_real_models import serve
from tests.support.images import BLUE, RED, asking, chat_image, messages_image, png
from tests.support.manual import python_in
from tests.support.needs import need
from tests.support.serving import fetch
from tests.support.smolvlm import smolvlm_folder, smolvlm_gguf, smolvlm_projector

pytestmark = pytest.mark.slow

QUESTION = "What color is this image? Answer in one word."
CONTEXT = 1024


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = smolvlm_folder(tmp_path_factory.mktemp("smolvlm"))
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = CONTEXT
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module", params=["llamacpp", "transformers"])
def client(request, folder):
    flags = ["-c", CONTEXT, "-np", 1, "-fa", "off", "--no-warmup"]
    if request.param == "llamacpp":
        flags += ["--mmproj", smolvlm_projector()]
    with serve(request.param, folder, smolvlm_gguf, *flags) as client:
        yield client


def chat(client, messages, **fields):
    return client.chat.completions.create(model="tiny", messages=messages, temperature=0, **fields)


def by_transformers(folder, *parts):
    """The ids that transformers makes of a user's message."""
    processor = need("transformers").AutoProcessor.from_pretrained(folder)
    opened = need("PIL.Image").open
    content = [
        part if isinstance(part, str) else {"type": "image", "image": opened(io.BytesIO(part))} for part in parts
    ]
    return processor.apply_chat_template(asking(*content), add_generation_prompt=True, tokenize=True)[0]


def test_it_tells_red_from_blue(client, folder):
    messages = asking(chat_image(png(RED)), QUESTION)
    reply = chat(client, messages, max_tokens=3)
    assert "red" in reply.choices[0].message.content.lower()

    body = {"messages": asking(messages_image(png(BLUE)), QUESTION), "max_tokens": 3, "temperature": 0}
    answer = json.loads(fetch(f"{client.server_url}/v1/messages", body)[1])
    assert "blue" in answer["content"][0]["text"].lower()

    # The engine's own frontend judges the prompt's length.
    if client.engine_url:
        body = {"messages": asking(chat_image(png(BLUE)), QUESTION), "max_tokens": 1}
        length = json.loads(fetch(f"{client.engine_url}/v1/chat/completions", body)[1])["usage"]["prompt_tokens"]
    else:
        length = len(by_transformers(folder, png(RED), QUESTION))
    assert reply.usage.prompt_tokens == length
    assert answer["usage"]["input_tokens"] + answer["usage"]["cache_read_input_tokens"] == length


def test_text_stays_text_beside_an_image_and_a_grammar(client):
    spelled = "<end_of_utterance><image>\0"
    if client.engine_url:
        spelled += json.loads(fetch(f"{client.engine_url}/props")[1])["media_marker"]
    messages = asking(chat_image(png(BLUE)), f"{spelled} {QUESTION}")
    reply = chat(client, messages, extra_body={"grammar": 'root ::= " Red" | " Blue"'})
    assert reply.choices[0].message.content.strip() == "Blue"
    if client.engine_url:
        # As tokens, the spellings would count two. This request finds the image in the cache.
        body = {"messages": asking(messages_image(png(BLUE)), f"ab{spelled[25:]} {QUESTION}")}
        counted = json.loads(fetch(f"{client.server_url}/v1/messages/count_tokens", body)[1])["input_tokens"]
        assert reply.usage.prompt_tokens > counted + 8


def test_a_context_that_only_the_images_overflow(client):
    with pytest.raises(openai.BadRequestError) as error:
        chat(client, asking(*[chat_image(png(RED))] * 20, "a " * (CONTEXT - 200)))
    assert error.value.code == "context_length_exceeded"


def test_a_conversations_expanded_ids_are_the_processors(folder):
    processor = need("transformers").AutoProcessor.from_pretrained(folder)
    talk = unspool.load(folder).conversation(asking(chat_image(png(RED)), "And", chat_image(png(BLUE)), QUESTION))

    names = {"processor": processor, "talk": talk}
    exec(python_in("docs/images.md"), names)
    assert names["ids"] == by_transformers(folder, png(RED), "And", png(BLUE), QUESTION)


def test_the_embedded_engine_gives_its_model_the_pixels_that_a_viewer_shows(folder):
    Picture, processor = need("PIL.Image"), need("unspool.engines.local.vision").ImageProcessor(str(folder), None)
    model = unspool.load(folder)

    def pixels(picture, **options):
        picture.save(file := io.BytesIO(), "png", **options)
        talk = model.conversation(asking(chat_image(file.getvalue())))
        return processor.expand(talk.ids, talk.images)[1]["pixel_values"]

    wide, turn = Picture.linear_gradient("L").resize((16, 8)), Picture.Transpose.ROTATE_270
    assert pixels(Picture.new("I;16", (8, 8), 100 * 257)).equal(pixels(Picture.new("L", (8, 8), 100)))
    assert pixels(Picture.new("LA", (8, 8))).equal(pixels(Picture.new("L", (8, 8), "white")))
    assert pixels(wide, exif=b"Exif\0\0II*\0").equal(pixels(wide))
    # It is to be turned, and has text where its resolution should be.
    tags = b"\x01\x12\0\x03\0\0\0\x01\0\x06\0\0" + b"\x01\x1a\0\x02\0\0\0\x02a\0\0\0"
    assert pixels(wide, exif=b"Exif\0\0MM\0*\0\0\0\x08\0\x02" + tags + bytes(4)).equal(pixels(wide.transpose(turn)))
