"""The Responses protocol: `reader` puts a request in the shape of Chat Completions, and `writer` answers it."""
