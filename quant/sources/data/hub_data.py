"""A data set on the Hugging Face hub, as OWNER/NAME[:CONFIG][:SPLIT]. It is streamed, and only its start is fetched."""

import os
import re
from itertools import islice
from pathlib import Path
from types import ModuleType

from analyzer import QuantplanError
from analyzer.errors import brief

from ...extras import require
from ...progress import Tell

_NAME = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<name>[\w.-]+)(?P<choices>(:[^:/]+){0,2})")


def is_hub_name(data: str) -> bool:
    """A path that is mistyped within a folder that exists, or that names a file, is not sent to the hub."""
    found = _NAME.fullmatch(data)
    is_file = found and re.fullmatch(r"\.[a-z]+2?", Path(found["name"]).suffix, re.IGNORECASE)
    return bool(found and not is_file and not os.path.exists(found["owner"]))


def require_datasets(data: str) -> ModuleType:
    try:
        return require("datasets", "datasets")
    except QuantplanError as error:
        raise QuantplanError(f"There is no file or folder {data}. Is it a data set on the hub? {error}") from error


def hub_rows(data: str, wanted: int, tell: Tell) -> list[object]:
    datasets, (name, *choices) = require_datasets(data), data.split(":")
    try:
        configs = datasets.get_dataset_config_names(name)
        config = choices.pop(0) if len(choices) == 2 or (choices and choices[0] in configs) else None
        if config is None and len(configs) > 1 and not datasets.get_dataset_default_config_name(name):
            raise QuantplanError(
                f"{name} has several parts: {', '.join(configs[:8])}. Name one, as {name}:{configs[0]}."
            )
        splits = datasets.load_dataset(name, config, streaming=True)
        split = choices[0] if choices else min(splits, key=lambda each: (each != "train", "train" not in each))
        if split not in splits:
            known = ", ".join([*splits, *configs[:8]])
            raise QuantplanError(f"{name} has no part or split {split!r}. Give one of {known}.")
        tell(f"Reading the split {split!r} of {name} from the hub: up to {wanted:,} rows, from the start of its files.")
        stream = splits[split].decode(False) if splits[split].features else splits[split]
        return list(islice(stream.shuffle(seed=0, buffer_size=1), wanted))  # the order of its files is shuffled
    except QuantplanError:
        raise
    except datasets.exceptions.DatasetNotFoundError as error:
        raise QuantplanError(
            f"There is no file or folder {name}, and the hub gives no such data set ({brief(error)}). "
            "Check the name. If it is private or gated, log in with `hf auth login`."
        ) from error
    except Exception as error:
        raise QuantplanError(
            f"There is no file or folder {name}, and it cannot be read from the hub ({brief(error)}). "
            "Check the network, or download it and give its folder."
        ) from error
