"""One module for each library. A contender runs a `Trial`, and returns a function that reads the answer from it."""

from collections.abc import Callable

from trial import Answer

Reader = Callable[[], Answer | str]
