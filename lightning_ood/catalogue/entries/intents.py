"""Requests to an assistant: ROSTD, CLINC and the sample that ships with the package."""

from collections.abc import Iterator
from functools import partial

from lightning_ood.catalogue.dataset import DataSet, File, Layout, Part, only, without
from lightning_ood.catalogue.entries.common import authors, github, shipped
from lightning_ood.catalogue.readers import Csv, DataFile, Tabs, damaged, parse_json
from lightning_ood.corpus.examples import Example

_rostd = github("vgtomahawk/LR_GC_OOD", "7650edfbedea05a3c4e66d98bdfc94a0d2fba737", "code/data/fbrelease/unsup")


def _rostd_parts(train: str | File, validation: str | File, test: str | File) -> dict[str, Part]:
    # Spaces around a text stay, as in the paper: they change its tokens.
    read = Tabs(fields=4, text=(2,), label=0)
    return {
        "train": Part(train, read, without("outOfDomain")),
        "validation": Part(validation, read, without("outOfDomain")),
        "test": Part(test, read, without("outOfDomain")),
        "ood": Part(test, read, only("outOfDomain")),
        "ood_validation": Part(validation, read, only("outOfDomain")),
    }


ROSTD = DataSet(
    name="rostd",
    classes=[
        "weather/find",
        "weather/checkSunrise",
        "weather/checkSunset",
        "alarm/snooze_alarm",
        "alarm/set_alarm",
        "alarm/cancel_alarm",
        "alarm/time_left_on_alarm",
        "alarm/show_alarms",
        "alarm/modify_alarm",
        "reminder/set_reminder",
        "reminder/cancel_reminder",
        "reminder/show_reminders",
    ],
    sizes={"train": 30521, "validation": 4181, "test": 8621, "ood": 3090},
    layouts=[
        authors("rostd", _rostd_parts("OODRemovedtrain.tsv", "dev.tsv", "test.tsv")),
        Layout(
            "the publisher's files",
            _rostd_parts(
                _rostd("OODRemovedtrain.tsv", "ed2d4ab6141182935f34deb9ab961b1f6b9b89c1bcda6e8f075bbd08492d4012", 1.7),
                _rostd("eval.tsv", "dc63d94512c4050a47560a83a5f101383341302cda176606b2c903dea2e762eb", 0.3),
                _rostd("test.tsv", "c43df2b7a5df63cbee2bb1dab6e17367a3085d2a8d201841a0537b37523bcb81", 0.7),
            ),
        ),
    ],
)


def _clinc_list(key: str, file: DataFile) -> Iterator[Example]:
    """Read one of the file's lists of `[text, intent]`."""
    lists = parse_json(file.text(), file)
    if not isinstance(lists, dict) or not isinstance(lists.get(key), list):
        raise damaged(file, f"expected an object with a list under {key!r}")
    for row, pair in enumerate(lists[key], start=1):
        place = f"{file.place(row)} of {key!r}"
        match pair:
            case [str(text), str(intent)]:
                yield Example(place, text, intent)
            case _:
                raise damaged(place, "expected a text and an intent")


def _clinc_parts(file: str | File) -> dict[str, Part]:
    keys = {"train": "train", "validation": "val", "test": "test", "ood": "oos_test"}
    keys |= {"ood_train": "oos_train", "ood_validation": "oos_val"}  # The open intent protocol tests on these too.
    return {split: Part(file, partial(_clinc_list, key)) for split, key in keys.items()}


_clinc = github("clinc/oos-eval", "828f8093932c8fe6ca7936c3d2e52903b1c523de", "data")
_CLINC_FULL = _clinc("data_full.json", "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0", 2.5)

CLINC = DataSet(
    name="clinc",
    sizes={"train": 15000, "validation": 3000, "test": 4500, "ood": 1000},
    layouts=[
        authors("clinc", _clinc_parts("data/data_full.json")),
        Layout("the publisher's file", _clinc_parts(_CLINC_FULL)),
    ],
)

_SAMPLE_FILES = ("train", "validation", "calibration", "test", "new_intents", "other_style")
QUICKSTART = DataSet(
    name="quickstart", layouts=[shipped("quickstart", {name: Part(f"{name}.csv", Csv()) for name in _SAMPLE_FILES})]
)
