"""What the leak check and the benchmark accept as a step."""

import inspect


def require_step(step: object) -> None:
    """Calling a generator function does no work, so it would pass, and very fast."""
    __tracebackhide__ = True
    if not callable(step):
        raise TypeError(
            f"step has to be a function that takes no argument; it is a {type(step).__name__}. "
            "An example is `lambda: model(next(batches))`."
        )
    if inspect.isgeneratorfunction(step) or inspect.iscoroutinefunction(step) or inspect.isasyncgenfunction(step):
        raise TypeError(
            "step is a generator function or is async, so calling it runs nothing. "
            "Give a function that does one step's work, such as `lambda: list(step())`."
        )
