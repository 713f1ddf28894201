"""Get a backbone's files from a folder or a Hugging Face repository, or say why that failed."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError

from secondsite.errors import InputError


def optional_file(place: str, *names: str) -> Path | None:
    """Return the first of these files that a folder or a repository has, or None."""
    if Path(place).is_dir():
        return next((path for name in names if (path := Path(place, name)).is_file()), None)
    offline = False  # after one failure to connect, only the client's cache is searched
    for name in names:
        try:
            return Path(hf_hub_download(place, name, local_files_only=offline))
        except GatedRepoError as error:
            raise unavailable(place, error) from None
        except Exception as error:  # the client's errors share no base class
            offline |= isinstance(error, LocalEntryNotFoundError)
    return None


def required_file(place: str, *names: str) -> Path:
    """Return the first of these files that a folder or a repository has, or refuse it."""
    if path := optional_file(place, *names):
        return path
    if Path(place).is_dir():
        raise InputError(f"{place} holds no {names[0]}. Name the file of weights itself.")
    raise unavailable(place)


def unavailable(name: str, cause: Exception | None = None) -> InputError:
    """Return the error for weights that could not be downloaded, with advice that fits `cause`."""
    if isinstance(cause, GatedRepoError):
        return InputError(
            f"{name} is a gated repository. Accept its terms on its Hugging Face page, and then "
            "log in with `hf auth login` or set HF_TOKEN to your access token."
        )
    return InputError(
        f"The pretrained weights of {name} could not be fetched. Check the name and the network, "
        "or download them elsewhere and give their folder as `backbone` or their file as `weights`."
    )
