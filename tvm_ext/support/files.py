"""Writing files so that a failure leaves the earlier ones whole."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tvm_ext.support.errors import Error


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path of the same name; it replaces `path` if the block succeeds."""
    final = Path(path)
    try:
        with tempfile.TemporaryDirectory(dir=final.parent, prefix=".tvm_ext-") as folder:
            scratch = Path(folder, final.name)
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            scratch.replace(final)
    except OSError as error:
        raise Error(
            f"{final}: cannot write it ({error.strerror or error}). "
            "Choose a file in a folder that exists, is writable and has room."
        ) from error
