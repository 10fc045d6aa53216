"""Text to message: one machine, which takes every format as data. `machine` has the theory of operation."""
