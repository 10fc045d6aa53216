"""OpenAI's and Anthropic's protocols, in front of any engine that turns ids into ids. It needs the extra `server`."""

from unspool.engines import Engine, Sampling, open_engine
from unspool.server.app import create_app
from unspool.server.limits import Limits

__all__ = ["Engine", "Limits", "Sampling", "create_app", "open_engine"]
