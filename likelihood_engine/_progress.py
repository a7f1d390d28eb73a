"""Progress bars for the stages around the sampling."""

from tqdm.auto import tqdm

from . import _distributed

_PATIENCE = 1.0
"""In seconds. A stage that is done sooner shows nothing."""


def progress_bar(label: str, total: int, unit: str) -> tqdm:
    is_hidden = not _distributed.is_leader()
    return tqdm(None, label, total, False, unit=f" {unit}", delay=_PATIENCE, disable=is_hidden)
