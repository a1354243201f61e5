"""Listing the files of a dataset on the Hugging Face hub, all at one commit."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import quote

from vlmx.assets.errors import FetchError
from vlmx.assets.paths import stays_inside
from vlmx.assets.transfer import TIMEOUT_S, Remote, explaining_failures


def hub_files(repo_id: str, patterns: Sequence[str], revision: str = "main") -> list[Remote]:
    """The files whose paths match a pattern, in which `*` also matches `/`. It honours HF_TOKEN and HF_ENDPOINT."""
    from huggingface_hub import RepoFile, constants, hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    page = f"{constants.ENDPOINT}/datasets/{repo_id}"
    remedy = f"If the dataset is gated, accept its terms at {page}, then run `hf auth login` or set HF_TOKEN."
    with explaining_failures(Remote(url=page, path=repo_id)):
        commit, entries = _listing(repo_id, revision, remedy)
    headers = build_hf_headers(library_name="vlmx")
    found = [
        Remote(
            url=hf_hub_url(repo_id, entry.path, repo_type="dataset", revision=commit),
            path=entry.path,
            size_bytes=entry.size,
            sha256=entry.lfs.sha256 if entry.lfs else None,
            revision=commit,
            headers=headers,
            access_remedy=remedy,
        )
        for entry in entries
        if isinstance(entry, RepoFile) and stays_inside(entry.path)
        if any(fnmatchcase(entry.path, pattern) for pattern in patterns)
    ]
    if not found:
        raise FetchError(
            f"The dataset {repo_id} holds no {' or '.join(patterns)} at revision {revision}. "
            "If its layout has changed, set benchmark.revision to an older commit, or put the files in place by hand."
        )
    return sorted(found, key=lambda remote: remote.path)


def _listing(repo_id: str, revision: str, remedy: str) -> tuple[str, list[Any]]:
    from huggingface_hub import HfApi, errors
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    api = HfApi()
    try:
        # `api.dataset_info` asks the same, but gives up at the first rate limit.
        url = f"{api.endpoint}/api/datasets/{repo_id}/revision/{quote(revision, safe='')}"
        response = http_backoff("GET", url, headers=build_hf_headers(library_name="vlmx"), timeout=TIMEOUT_S)
        hf_raise_for_status(response)
        commit = dict(response.json()).get("sha") or revision
        return commit, list(api.list_repo_tree(repo_id, repo_type="dataset", revision=commit, recursive=True))
    except errors.RevisionNotFoundError as error:
        raise FetchError(f"The dataset {repo_id} has no revision {revision}. Correct benchmark.revision.") from error
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (408, 429) or status >= 500:  # no refusal, so a token would not help
            raise
        raise FetchError(f"The hub refused to list the dataset {repo_id} (HTTP {status}). {remedy}") from error
    except ValueError as error:
        raise FetchError(f"{api.endpoint} did not answer as a hub does ({error}). Check HF_ENDPOINT.") from error
