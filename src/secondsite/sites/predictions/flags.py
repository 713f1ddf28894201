"""The reasons for which a model flags a photograph that it should not judge."""

import numpy as np

from secondsite.notices import notice

FLAG_COLUMN = "image_flag"
DARK, BLURRED, UNFAMILIAR = 1, 2, 3  # 0 is no flag
FLAG_NAMES = (None, "dark", "blurred", "unfamiliar")
_MEANINGS = {
    DARK: "nearly black",
    BLURRED: "badly blurred",
    UNFAMILIAR: "no fundus, or unlike all that the model was trained on",
}


def note_flags(site: str, flags: np.ndarray) -> None:
    """Give a notice that counts the flagged photographs of a site, if it has any."""
    counts = np.bincount(flags, minlength=len(FLAG_NAMES))
    if flags.any():
        reasons = "; ".join(f"{counts[k]:,} {words}" for k, words in _MEANINGS.items() if counts[k])
        notice(
            f"{site}: the model should not judge {counts[1:].sum():,} of {len(flags):,} "
            f"photograph(s) ({reasons}). They have risks and count in the measures, and the "
            f"column {FLAG_COLUMN} of the predictions marks them.",
            site,
        )
