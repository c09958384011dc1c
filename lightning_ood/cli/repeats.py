"""Options of `fit` that name input files, and are given more than once. The parser alone would keep the last."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile

import yaml

from lightning_ood.errors import UserError

_NAMES_FILES = re.compile(r"--(?:input|data\.(?:train|validation|calibration|test|targets|ood(?:\..+)?))")
_TAKES_NO_LIST = ("--input", "--data.ood")


def with_files_joined(args: Sequence[str]) -> list[str]:
    """Give each such option once, with a list of all its files. That list replaces what a config names.

    A `null` or `[]` takes back the files before it.

    >>> with_files_joined(["--data.train", "a.csv", "b.csv", "--seed_everything=1", "--data.train=c.csv"])
    ['--seed_everything=1', '--data.train=["a.csv", "b.csv", "c.csv"]']
    """
    values: dict[str, list[str]] = defaultdict(list)
    joined, taken = list[str](), 0
    for position, arg in enumerate(args):
        if position < taken:
            continue
        flag, equals, value = arg.partition("=")
        flag = flag.replace(".init_args.", ".", 1)
        following = list(takewhile(_is_value, args[position + 1 :]))
        given = [value] * bool(equals) + following
        if not _NAMES_FILES.fullmatch(flag) or not given:
            joined.append(arg)
            continue
        taken = position + 1 + len(following)
        earlier = [each for each in values[flag] if each not in ("null", "[]")]
        values[flag] = given if given in (["null"], ["[]"]) else earlier + given
        joined = [each for each in joined if not each.startswith(f"{flag}=")]
        joined.append(f"{flag}={_one_value(flag, values[flag])}")
    return joined


def _is_value(arg: str) -> bool:
    return arg == "-" or not arg.startswith("-")


def _one_value(flag: str, values: Sequence[str]) -> str:
    if len(values) == 1:
        return values[0]
    if flag in _TAKES_NO_LIST:
        remedy = "Give each file as --data.ood.NAME FILE." if flag == "--data.ood" else "Run the command for each."
        raise UserError(f"{flag} takes one value, and got {len(values)}. {remedy}")
    return json.dumps([item for value in values for item in _items(flag, value)], ensure_ascii=False)


def _items(flag: str, value: str) -> list[str]:
    if value.startswith("[") and value.endswith("]"):
        try:
            return list(yaml.load(value, yaml.BaseLoader))  # This loader leaves a name such as 007 as it is.
        except yaml.YAMLError:
            return [value]
    return [each.strip() for each in value.split(",")] if flag == "--data.targets" else [value]
