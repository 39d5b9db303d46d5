"""Downloads pretrained models. A test skips only where the hub cannot be reached."""

from http import HTTPStatus

import pytest
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import FileMetadataError, HfHubHTTPError, LocalEntryNotFoundError


def download(repository, file, **options):
    try:
        return hf_hub_download(repository, file, **options)
    except LocalEntryNotFoundError as error:
        # The client raises this for a refusal and for an answer that makes no sense too.
        cause = error.__cause__
        if isinstance(cause, FileMetadataError) or (isinstance(cause, HfHubHTTPError) and not is_down(cause)):
            raise
        pytest.skip(f"the hub is out of reach, and {repository} is not in the cache: {cause}")


def is_down(error):
    status = error.response.status_code
    return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
