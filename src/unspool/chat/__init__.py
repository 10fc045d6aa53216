"""A request as typed values, which is all that the layers below a protocol's reader see.

request    the values: `ChatRequest`, its messages, tools and demands
sampling   how to sample: what a request may set, and what an engine is given
engine_fields  the fields that the engines add to the protocols, each honoured or refused
engine_info  what an engine supports
fields     reading JSON into types, with errors that name the client's own fields
history    OpenAI's messages, read into those values; the library takes them too
tools      likewise OpenAI's tools, `tool_choice` and `response_format`
"""
