"""Images for the embedded engine, through the model's own processor."""

from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from itertools import groupby
from typing import Any

import PIL.Image
import PIL.ImageOps
import torch
from transformers import AutoProcessor

from unspool.chat.fields import refuse
from unspool.chat.image_files import Image
from unspool.chat.images import spliced
from unspool.errors import RequestError
from unspool.prompts.renderer import PromptTooLong, fitting

# What a processor says of each token. We give it only the placeholders, so these are not the prompt's.
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_FIRST_TRIED = 4


class ImageProcessor:
    """Raises `ImportError` if the model's processor needs a package that is missing."""

    def __init__(self, source: str, revision: str | None) -> None:
        self._processor: Any = AutoProcessor.from_pretrained(source, revision=revision)  # type: ignore[no-untyped-call]
        if not hasattr(self._processor, "image_processor"):
            raise ValueError("it has no processor for images")

    def expand(
        self, prompt: list[int], images: Sequence[Image], context: int | None = None
    ) -> tuple[list[int], dict[str, Any]]:
        """The prompt with each placeholder expanded, and the model's other inputs.

        Fifty screenshots can unpack to gigabytes, and be too many for the `context`. So the first few are tried, and
        then twice as many each time.
        """
        count = _FIRST_TRIED
        while count < len(images):
            if context and len(self._expand(prompt, images[:count])[0]) >= context:
                raise PromptTooLong("more tokens", "messages", context)
            count *= 2
        ids, inputs = self._expand(prompt, images)
        return fitting(ids, "messages", context), inputs

    def _expand(self, prompt: list[int], images: Sequence[Image]) -> tuple[list[int], dict[str, Any]]:
        """The processor never gets the prompt's text, which it would encode again.

        It gets the placeholders alone, with an end token between them, and each one's ids are then spliced into ours.
        """
        tokenizer = self._processor.tokenizer
        text = tokenizer.eos_token.join([tokenizer.decode(list(image.placeholder)) for image in images])
        try:
            inputs = self._processor(
                text=[text], images=[list(map(_opened, images))], add_special_tokens=False, return_tensors="pt"
            )
        except ValueError as error:
            raise RequestError(f"The model's processor refuses the images: {error}", "messages") from error
        own_ids = inputs["input_ids"][0].tolist()
        groups = groupby(range(len(own_ids)), lambda place: own_ids[place] == tokenizer.eos_token_id)
        runs = [list(places) for is_end, places in groups if not is_end]

        def runs_of(name: str) -> list[list[int]]:
            return [inputs[name][0, places].tolist() for places in runs]

        others = {name: value for name, value in inputs.items() if name not in _PER_TOKEN}
        for name in ("token_type_ids", "mm_token_type_ids"):
            if name in inputs:
                others[name] = torch.tensor([spliced([0] * len(prompt), images, runs_of(name))])
        return spliced(prompt, images, runs_of("input_ids")), others


def _opened(image: Image) -> PIL.Image.Image:
    """The image the right way up, on white where it is transparent. Of an animation it is the first frame."""
    try:
        picture: PIL.Image.Image = PIL.Image.open(BytesIO(image.data))
        picture.load()
    except Exception:  # Pillow's decoders raise errors of many kinds
        refuse(image.param, "this image cannot be used, since it is damaged")
    with suppress(Exception):  # as in a viewer, faulty EXIF data does not spoil the pixels
        PIL.ImageOps.exif_transpose(picture, in_place=True)
    if picture.mode.startswith("I"):  # grey of 16 bits, which converting would clip to white
        picture = picture.point(lambda level: level / 257)
    layer = picture.convert("RGBA")
    return PIL.Image.alpha_composite(PIL.Image.new("RGBA", layer.size, "white"), layer).convert("RGB")
