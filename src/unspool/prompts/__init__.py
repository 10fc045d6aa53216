"""Messages to token ids.

renderer    guards the text, has a `template` render it, and gives the result to the `encoder`
template    puts messages in the `conventions` that `discovery` found, and renders them in the `sandbox`
"""
