"""unspool's parser and grammars inside another server, its host.

`entry_points` runs in every process of a host. `vllm` and `sglang` hold the hooks, and each imports its host.
"""
