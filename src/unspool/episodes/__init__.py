"""Episodes: the exact ids of a client that sends its history back as text.

An episode is a list of turns that never change. Each holds only its own ids, and names the turn that it follows, so
together they are a forest. A request is matched to the deepest turn that its history passes through, and its prompt is
that turn's ids and the seam for the rest. A history that matches less only starts a branch.

turns     a turn as it is stored
matching  finding the stored turns in a history
prompts   from a request and the turns, the next prompt
episode   `Episode`, the library's way in
export    the turns and sequences that a trainer takes
"""
