"""What a column's heading says about its role, and how a heading stays text in a spreadsheet."""

import re
import unicodedata

_UNIT = r"[nuμm]?s|secs?|(milli)?seconds?|mins?|minutes?|h|hrs?|hours?|d|days?|weeks?|yrs?|years?"
_TIME_NAMES = [  # the surest first
    rf"(elapsed |sim )?(times?|time ?stamps?|date ?time|elapsed)( (in )?({_UNIT}|utc))?",
    rf"t( ({_UNIT}))?",
    r"dates?",
    r"secs?|seconds?|minutes?|hours?|days?|weeks?|months?|years?",
    r"frames?|(time ?)?steps?",
]
_TRAJECTORY_NAME = (
    r"(traj|trajectory|run|trial|subject|series|experiment|replicate|rep|episode|patient|track"
    r"|particle|sequence|session|participant|individual) ?(id|no|nr|number|index|name)?|id"
)
_ACTIVE = tuple("=+-@\t\r#%'")  # what starts a formula or a comment, and the escape itself


def _words(heading: str) -> str:
    """Lower-case words, without the unit in brackets."""
    bare = re.sub(r"[(\[].*", "", unicodedata.normalize("NFKC", heading))
    return " ".join(re.findall(r"[^\W_]+", bare.casefold()))


def stated_unit(heading: str) -> str | None:
    """The unit of time at the end of a heading, as in ``Time (ms)`` or ``t_ms``."""
    found = re.search(rf"[\W_]({_UNIT})\W*$", unicodedata.normalize("NFKC", heading).casefold())
    return found[1] if found else None


def time_rank(heading: str) -> int | None:
    """How surely a heading names the time: 0 is surest, and None not at all."""
    words = _words(heading)
    if heading[:1] == "T" and words == "t" and heading != "T" and not stated_unit(heading):
        return None  # a temperature
    return next((i for i, name in enumerate(_TIME_NAMES) if re.fullmatch(name, words)), None)


def is_date(heading: str) -> bool:
    return any(word.startswith("date") for word in _words(heading).split())


def is_trajectory(heading: str) -> bool:
    return bool(re.fullmatch(_TRAJECTORY_NAME, _words(heading)))


def is_index(heading: str) -> bool:
    """Whether this is how pandas or R head the numbers of the rows."""
    return bool(re.fullmatch(r"|index|level_\d|Unnamed: \d+(\.\d+)?", heading))


def escaped(text: str) -> str:
    """Text that a spreadsheet will not run as a formula."""
    return "'" + text if text.startswith(_ACTIVE) else text


def unescaped(text: str) -> str:
    return text[1:] if text[:1] == "'" and text[1:].startswith(_ACTIVE) else text
