"""What all protocols share, from a backend's outputs to the bytes of a response. Start at `choices`."""
