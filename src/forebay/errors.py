"""Errors that a user can act on. Each is shown as one line, with no traceback."""

import errno
import re
import shlex
from enum import StrEnum, auto
from importlib import import_module
from pathlib import Path
from types import ModuleType


class Reason(StrEnum):
    """The kind of a failure, named where its cause is known. Status and metrics show it."""

    CREDENTIALS = auto()
    CLOCK = auto()
    ACCESS_DENIED = auto()
    NOT_FOUND = auto()
    WRONG_REGION = auto()
    NO_ROOM = auto()
    UNAVAILABLE = auto()
    UNREACHABLE = auto()
    NO_ANSWER = auto()
    OTHER = auto()


_REASONS_BY_ERRNO = {
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Reason.ACCESS_DENIED),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), Reason.NO_ROOM),
    **dict.fromkeys((errno.EHOSTUNREACH, errno.ENETUNREACH), Reason.UNREACHABLE),
}


class Failure(Exception):
    """The command can't do its job."""

    exit_code = 1

    def __init__(
        self, message: str, reason: Reason = Reason.OTHER, http_status: int | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.http_status = http_status


class BadSettings(Failure):
    """A setting is unknown, malformed or unsafe."""

    exit_code = 2


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that needs an optional dependency, or say how to install that."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        hint = _how_to_install(extra)
        raise BadSettings(f"{purpose} needs the '{extra}' extra ({error}): {hint}") from None


def _how_to_install(extra: str) -> str:
    """Names the extra's own packages, since the wheel or repository may be out of reach by now."""
    from importlib.metadata import distributions

    for installed in distributions(name="forebay", path=[str(Path(__file__).parents[1])]):
        needs = (requirement.partition(";") for requirement in installed.requires or ())
        if packages := [
            name.strip() for name, _, when in needs if extra in re.split("['\"]", when)
        ]:
            return f"run {shlex.join(['pip', 'install', *packages])} in Forebay's environment"
    return f'in Forebay\'s source folder, run pip install ".[{extra}]"'


def folder_problem(error: OSError) -> str | None:
    """Why a folder can't be made or used. "File exists" would sound harmless."""
    return "a file is in the way" if isinstance(error, FileExistsError) else error.strerror


def reason_of(error: BaseException) -> Reason:
    """For a Failure, or an error of the operating system."""
    if isinstance(error, Failure):
        return error.reason
    if isinstance(error, ConnectionError | TimeoutError):
        return Reason.UNREACHABLE
    return _REASONS_BY_ERRNO.get(getattr(error, "errno", None) or 0, Reason.OTHER)


def one_line(error: BaseException) -> str:
    """The error's own words, or its type if it has none."""
    return " ".join(str(error).split()) or type(error).__name__
