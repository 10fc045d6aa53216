"""The stage after an engine, for a gateway to embed: an async stream of ids in, a protocol's reply out."""
