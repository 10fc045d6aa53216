"""Conversations as token ids, in which what the model sampled is never encoded again.

The same text has many encodings, and a template does not write a turn just as the model did. So a prompt that is
rendered afresh is not what the model saw, which spoils both a trainer's gradients and an engine's cache.

conversation  `Conversation`: prompts and outputs in turn
output        one turn's sampled ids, as they come in
bridge        the ids between an output and the next
tool_changes  telling the model of other tools in mid-conversation
transcript    the output that a finished message stands for
parts         what all these need of a model
"""
