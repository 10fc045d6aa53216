"""Files as programs save them, whole and cut short. Pillow judges which can be read."""

import io
import random
import struct

import pytest

import unspool
from tests.support.images import asking, chat_image, seeing_model
from tests.support.needs import need

Picture = need("PIL.Image")


def saved(kind, side=48, frames=1, **options):
    first, *rest = [Picture.frombytes("RGB", (side, side), noise(3 * side**2, seed)) for seed in range(frames)]
    first.save(file := io.BytesIO(), kind, **options, **({"save_all": True, "append_images": rest} if rest else {}))
    return file.getvalue()


def noise(size, seed):
    return random.Random(seed).randbytes(size)


def with_thumbnail(jpeg):
    thumbnail = saved("jpeg", 8)
    return jpeg.replace(b"\xff\xda", b"\xff\xe2" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + b"\xff\xda", 1)


WHOLE = {
    "progressive": saved("jpeg", progressive=True),
    "restarts": saved("jpeg", restart_marker_rows=1),
    "thumbnail": with_thumbnail(saved("jpeg")),
    "stray bytes": saved("jpeg").replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
    "gif": saved("gif", comment=b"\0;"),
    "animated webp": saved("webp", frames=2),
    "animated png": saved("png", frames=2),
}
WITH_MORE_OR_LESS = {
    "motion photo": saved("jpeg") + noise(999, 0),
    "two pictures": saved("mpo", frames=2),
    "animated gif": saved("gif", frames=3, loop=0),
    "no trailer": saved("gif")[:-1],
}


@pytest.fixture(scope="module")
def model():
    return seeing_model()


@pytest.mark.parametrize("name", WHOLE | WITH_MORE_OR_LESS)
def test_what_pillow_reads_is_taken_as_it_is(model, name):
    data = (WHOLE | WITH_MORE_OR_LESS)[name]
    Picture.open(io.BytesIO(data)).load()
    assert [image.data for image in model.conversation(asking(chat_image(data))).images] == [data]


@pytest.mark.parametrize("name", WHOLE)
def test_a_file_that_is_cut_anywhere_is_refused(model, name):
    data = WHOLE[name]
    for end in range(12, len(data) - 1, len(data) // 40):
        with pytest.raises(unspool.RequestError, match="cut short"):
            model.conversation(asking(chat_image(data[:end])))
