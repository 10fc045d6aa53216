"""Reading a model's format off what its chat template renders. docs/derivation.md describes the method.

search    chooses among `response_template`, the chat template (`derive`) and the model's type and tokens
derive    builds candidates with `layout` and `frames`, tries `known` ones, and keeps what `proof` likes best
prober    cuts an assistant's turn out of a rendering
"""
