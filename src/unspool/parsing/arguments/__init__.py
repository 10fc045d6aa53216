"""One reader for each way of writing arguments. All turn their syntax into JSON text as it arrives."""
