"""Images in the real chat templates that write them, judged by transformers."""

import pytest

import unspool
from tests.support.images import BLUE, RED, asking, chat_image, png, text
from tests.support.needs import need
from tests.support.real_templates import BOS, EOS, model_of, package_templates

pytestmark = pytest.mark.slow

TOOL = {"type": "function", "function": {"name": "look", "description": "Look.", "parameters": {"type": "object"}}}
CALL = {"role": "assistant", "tool_calls": [{"id": "abcdefghi", "function": {"name": "look", "arguments": "{}"}}]}


def test_the_prompt_is_transformers_and_a_results_image_is_kept(tmp_path):
    render = need("transformers.utils.chat_template_utils").render_jinja_template
    seeing = []
    for source, name in package_templates("trl"):
        if "image" not in source:
            continue
        model, _ = model_of(source, tmp_path)
        try:
            talk = model.conversation(asking("One ", chat_image(png(RED)), " two\n", chat_image(png(BLUE))))
        except unspool.RequestError as error:
            assert "only text" in str(error), name
            continue
        seeing.append(name)
        messages = asking("One ", {"type": "image"}, " two\n", {"type": "image"})
        settings = {"chat_template": source, "add_generation_prompt": True, "bos_token": BOS, "eos_token": EOS}
        assert model.vocabulary.decode(talk.ids, False) == render([messages], **settings)[0][0], name

        result = {"role": "tool", "tool_call_id": "abcdefghi", "content": [text("Done."), chat_image(png(BLUE))]}
        talk = model.conversation([*asking(chat_image(png(RED)), "Look."), CALL, result], [TOOL])
        assert [image.data for image in talk.images] == [png(RED), png(BLUE)], name
        assert "Done." in model.vocabulary.decode(talk.ids, False), name
    assert len(seeing) >= 5, seeing
