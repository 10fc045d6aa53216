"""The engines that take and give text: Ollama, and any server with OpenAI's `/v1/completions`.

To the server they are engines like the others. `spelling` turns a prompt's ids into text and the output's markers back
into ids, `probes` finds out whether the engine leaves both as they are, and `engine` has what else the two share.
"""
