"""Telling a refusal by the Hugging Face Hub from a failure to reach it.

The Hub's clients answer both with their cached copy. After a refusal, such as that of a revoked token, it may be stale.
"""

from collections.abc import Callable

_REFUSALS = (401, 403, 404, 410)  # Any other failure says nothing about the repository.


def hub_answers(request: Callable[[], object]) -> bool:
    """Make a request of the Hub, and return whether it could be reached. A refusal raises its `HfHubHTTPError`."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    try:
        request()
    except HFValidationError:
        raise
    except Exception as error:  # The client passes on the errors of its HTTP library as they are.
        if isinstance(error, HfHubHTTPError) and error.response.status_code in _REFUSALS:
            raise
        return False
    return True
