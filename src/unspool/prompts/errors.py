"""The ways in which a template fails that leave it fit for other messages."""

from unspool.errors import TemplateError


class RenderError(TemplateError):
    """The template failed on, or refused, these messages, within its limits. It may well render others."""


class RefusalError(RenderError):
    """The template called `raise_exception`: it works, and does not take these messages."""
