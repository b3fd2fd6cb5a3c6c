"""The one error that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import ValidationError


class PhiQnnError(Exception):
    """A failure whose message names the cause and the remedy, in one paragraph."""


class BrokenModelError(PhiQnnError):
    """The model's own numbers are at fault, so trying again would end the same way."""


@contextmanager
def explained(what: str, remedy: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's errors of these kinds into `what: cause. remedy`."""
    try:
        yield
    except PhiQnnError:
        raise
    except kinds as error:
        raise PhiQnnError(f"{what}: {_cause(error)}. {remedy}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        faults = [(".".join(map(str, fault["loc"])), fault["msg"]) for fault in error.errors()]
        text = "; ".join(f"{key}: {fault}" if key else fault for key, fault in faults[:4])
    else:
        text = str(error) or type(error).__name__
    return " ".join(text.replace("Value error, ", "").split())[:600].rstrip(".")
