"""Files from the Hugging Face hub, at a pinned commit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path

from fedcausal_app.common.events import assigned
from fedcausal_app.errors import InputError

# The encoders that the package or its manual names, each at a fixed commit.
_TESTED = {
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "google/siglip-base-patch16-224": "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
    "google/siglip2-base-patch16-224": "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    "microsoft/resnet-18": "65a5785d9156231087c481e0c7dd33a5ff6f7e3e",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
    "timm/vit_base_patch32_clip_224.openai": "a6f597a30f7b82c51704746581f9a4e41421e878",
}
_revision: ContextVar[str] = ContextVar("revision", default="")


def at_revision(revision: str) -> AbstractContextManager[None]:
    """Within the block, take a repository's files from `ORG/NAME@COMMIT`, as a run stored it."""
    return assigned(_revision, revision or _revision.get())


def revision_of(files: Iterable[Path]) -> str:
    """The `ORG/NAME@COMMIT` of files in the hub's cache. Empty for files from anywhere else."""
    for path in files:
        if match := re.search(r"models--([^/]+)/snapshots/([0-9a-f]{40})/", path.as_posix()):
            return f"{match[1].replace('--', '/')}@{match[2]}"
    return ""


def from_hub(repository: str, alternatives: Sequence[str]) -> Path:
    """The first of these files that a repository has. A copy on this machine needs no network."""
    from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import GatedRepoError, RemoteEntryNotFoundError

    constants.HF_HUB_DISABLE_TELEMETRY = True
    repository, _, named = repository.partition("@")
    stored, _, commit = _revision.get().partition("@")
    revision = commit if stored == repository else named or _TESTED.get(repository)
    for name in alternatives:
        if isinstance(path := try_to_load_from_cache(repository, name, revision=revision), str):
            return Path(path)
    for name in alternatives:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except Exception as error:
            if isinstance(error, GatedRepoError):
                raise InputError(
                    f"{repository} is gated. Get access at https://huggingface.co/{repository}, "
                    "and then run `hf auth login` on each machine, or set HF_TOKEN."
                ) from None
            failure = type(error).__name__
            # After a timeout, the next file would have another hash than the other sites' copy.
            if not isinstance(error, RemoteEntryNotFoundError):
                break
    command = f"hf download {repository}" + (f" --revision {revision}" if revision else "")
    raise OSError(
        f"{failure}; on a machine with a network, `{command}` puts them in $HF_HOME, which can "
        "be copied"
    )


@contextmanager
def offline() -> Iterator[None]:
    """Let no library reach the hub within the block, whatever a model's files ask for."""
    from huggingface_hub import constants

    before, constants.HF_HUB_OFFLINE = constants.HF_HUB_OFFLINE, True
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before
