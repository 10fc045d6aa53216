"""Images through Dynamo's router, to a scripted worker that says that each takes a hundred tokens."""

import pytest

from tests.support.chat_model import decode
from tests.support.images import PLACEHOLDER, RED, TEMPLATE, asking, chat_image, data_url, png

pytestmark = pytest.mark.slow


def test_images_reach_a_worker_that_encodes_the_prompt_again(fleet, tmp_path):
    (template := tmp_path / "images.jinja").write_text(TEMPLATE.replace(PLACEHOLDER, "<file_sep>"))
    fleet.add_scripted(kind="sglang")
    replica = fleet.add_replica("--chat-template", template).ready()
    [message] = asking(chat_image(png(RED)), "<file_sep>", chat_image(png(1)))
    reply = replica.chat(message["content"])

    request = fleet.last_request()
    assert request["multi_modal_data"] == {"image_url": [{"Url": data_url(png(RED))}, {"Url": data_url(png(1))}]}
    assert "<file_sep><\u200bfile_sep><file_sep>" in decode(request["token_ids"])
    assert reply.choices[0].message.content == "Hello there"
    assert reply.usage.prompt_tokens == len(request["token_ids"]) + 200
    assert reply.usage.prompt_tokens_details.cached_tokens == 4
