"""A conversation's images, and its expanded ids."""

import pickle

import pytest

import unspool
from tests.support.images import BLUE, PLACEHOLDER, RED, TEMPLATE, asking, chat_image, png, seeing_model

FIRST, SECOND = asking("Look: ", chat_image(png(RED))), asking(chat_image(png(BLUE)), "And this?")


@pytest.fixture(scope="module")
def model():
    return seeing_model()


@pytest.fixture
def talk(model):
    talk = model.conversation(FIRST)
    talk.add_output([49, model.vocabulary.added_tokens["<|im_end|>"]], logprobs=[-1.0, -2.0])
    talk.add_messages(SECOND)
    return talk


def test_each_image_has_its_bytes_and_its_offset(model, talk):
    assert model.vocabulary.decode(talk.ids, False) == (
        f"<|im_start|>user\nLook:{PLACEHOLDER}<|im_end|>\n<|im_start|>assistant\nR<|im_end|>\n"
        f"<|im_start|>user\n{PLACEHOLDER}And this?<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [image.data for image in talk.images] == [png(RED), png(BLUE)]
    for image in talk.images:
        assert tuple(talk.ids[image.offset : image.offset + 3]) == image.placeholder
        assert model.vocabulary.decode(list(image.placeholder), False) == PLACEHOLDER
    assert pickle.loads(pickle.dumps(talk)).images == talk.images


def test_the_messages_make_the_same_conversation_again(model, talk):
    assert talk.messages == [*FIRST, {"role": "assistant", "content": "R"}, *SECOND]
    for again in (model.conversation(talk.messages), model.transcript(talk.messages)):
        assert again.ids == talk.ids
        assert [(each.offset, each.data) for each in again.images] == [(each.offset, each.data) for each in talk.images]


def test_expanded_ids_keep_their_mask_and_logprobs(talk):
    ids, mask, logprobs = talk.expanded([[7] * 10, [8] * 20])
    assert len(ids) == len(mask) == len(logprobs) == len(talk.ids) + 30 - 6
    assert (ids.count(7), ids.count(8)) == (10, 20)
    sampled = [(token, logprob) for token, is_sampled, logprob in zip(ids, mask, logprobs, strict=True) if is_sampled]
    assert sampled == [(49, -1.0), (talk.ids[talk.turns[0].tokens[-1]], -2.0)]
    with pytest.raises(unspool.InputError, match="each of the 2 images"):
        talk.expanded([[7]])


def test_a_bare_list_of_ids_would_lose_an_image(model):
    with pytest.raises(unspool.RequestError, match="only text"):
        model.render(FIRST)


def test_a_template_that_writes_no_image():
    with pytest.raises(unspool.RequestError, match="only text"):
        seeing_model(TEMPLATE.replace(PLACEHOLDER, "")).conversation(FIRST)
