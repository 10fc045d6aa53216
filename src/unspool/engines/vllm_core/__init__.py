"""vLLM's engine core, with this process in the place of vLLM's frontend.

We bind and the cores connect. `engine` shakes hands with them, `core` is the link to one, and `flow` is one generation
on it. `requests` and `outputs` have the messages, which are internal to vLLM and change between its releases.
"""

from unspool.engines.vllm_core.engine import VllmCoreEngine

__all__ = ["VllmCoreEngine"]
