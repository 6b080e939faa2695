"""The one rule of choice: a candidate replaces an earlier one only if it is clearly better."""

from torch import Tensor

MIN_SCORE = 1.5  # standard errors: about one chance in fifteen that a tie passes for a gain


def clearly_better(gains: Tensor, groups: float, least: float = 0.0) -> bool:
    """Whether the mean of paired ``gains`` on held-out data is beyond both luck and ``least``.

    ``groups`` counts the independent stretches of data that they come from.
    """
    doubt = gains.std(correction=0) / max(groups, 1) ** 0.5
    return bool(gains.mean() > max(least, MIN_SCORE * float(doubt)))
