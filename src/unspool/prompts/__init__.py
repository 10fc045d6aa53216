"""Messages to token ids. docs/prompts.md describes what a prompt holds.

renderer    takes a request, has an `adapter` render it, and gives that to the `encoder`
adapter     `guards` the request, fits its `tools`, `recasts` its history, and maps its `thinking` to the template's
diagnosis   chooses a template's `remedies`, by probing
template    puts messages in the `conventions` that `discovery` found, and renders them in the `sandbox`
sandbox     compiles a template so that `metering` charges each of its operations to a `budget`
"""
