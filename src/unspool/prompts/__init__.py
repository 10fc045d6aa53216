"""Messages to token ids.

renderer    guards a history and `recasts` it, has a `template` render it, and gives that to the `encoder`
template    puts messages in the `conventions` that `discovery` found, and renders them in the `sandbox`
"""
