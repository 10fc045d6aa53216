"""Reading a model's format off what its chat template renders. docs/derivation.md describes the method.

search    chooses among `response_template`, the chat template (`derive`) and the model's type and tokens
derive    builds candidates, tries the `known` ones, and keeps the one that fares best in the `proof`
layout    finds how a turn is wrapped and ended, and `reasoning` its markers of reasoning
frames    finds what stands around calls, and `readers` how their arguments are written
prober    cuts an assistant's turn out of a rendering, with the tools of `markup`
seams     finds what a template writes between two turns, for conversations
"""
