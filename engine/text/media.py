"""The marker that stands for an image while a prompt is text.

It has a part that is random in each process, so nobody can type it, and then the image's digest.
"""

import re
import secrets

from tokenglass.engine.text.images import Image

_MARKER = f"<__media_{secrets.token_hex(8)}_{{digest}}__>"
_ANY_MARKER = _MARKER.format(digest="[0-9a-f]{64}")

MEDIA_MARKER = re.compile(f"({_ANY_MARKER})")  # one group, so that `split` keeps the markers
BEFORE_MEDIA_MARKER = re.compile(f"(?={_ANY_MARKER})")
SHOWN_MEDIA_MARKER = "<__media__>"  # takes its place in the prompt's text as it is shown and stored


def media_marker(image: Image) -> str:
    return _MARKER.format(digest=image.digest)
