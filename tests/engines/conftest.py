"""The engines' quick tests use the server's fixtures: a server in front of a scripted engine."""

from tests.server.conftest import chat_folder, chat_model, each_server, scripted, server, shared, start

__all__ = ["chat_folder", "chat_model", "each_server", "scripted", "server", "shared", "start"]
