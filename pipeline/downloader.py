"""img2dataset's `download`, with its arguments and its output."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

from cluster.session import Cluster
from pipeline.display import open_display
from pipeline.document import Document
from pipeline.validation import validate
from stages.download.job import DownloadResult, download_all
from stages.download.options import DownloadOptions
from stages.errors import SettingsError

NAME = "download"


def download(
    url_list: str | os.PathLike[str], *ordered: object, quiet: bool = False, **flags: object
) -> DownloadResult:
    """Raises SettingsError if a flag is wrong, and Failure if no image could be had."""
    given = dict(zip(DownloadOptions.model_fields, (url_list, *ordered), strict=False)) | flags
    # None asks for the default, except where it is a choice of its own.
    given = {
        key: value for key, value in given.items() if value is not None or key == "compute_hash"
    }
    given |= {
        key: os.fspath(value) for key, value in given.items() if isinstance(value, os.PathLike)
    }
    options = validate(DownloadOptions, given, Document(NAME), (), Path.cwd())
    address = os.environ.get("RAY_ADDRESS", "auto") if options.distributor == "ray" else None
    with closing(open_display([NAME], quiet)) as display, Cluster(address) as cluster:
        display.wait(NAME, "reading the list")
        try:
            return download_all(options, cluster, partial(display.show, NAME))
        except SettingsError as error:
            raise SettingsError(str(error).replace("image_column", "url_col")) from error
