"""`lightning drift`."""

import json
import traceback
from dataclasses import asdict

from lightning_ood.cli.options import guard_parser, load_guard, read_options
from lightning_ood.errors import UserError
from lightning_ood.tables import open_table


def run(args: list[str]) -> int:
    parser = guard_parser(
        "drift",
        "Test whether FILE as a whole is less familiar than the guard's calibration texts. "
        "Prints one JSON object, and exits with 1 on an alarm.",
    )
    parser.add_argument("--alpha", type=float, default=0.05, help="the level of the test (default: 0.05)")
    parser.add_argument("--min_effect", type=float, default=0.05, help="the least effect that alarms (default: 0.05)")
    options = parser.parse_args(args)
    try:
        with open_table(options.file, read_options(options), lenient=True) as table:
            from lightning_ood.guard.files import texts_of

            drift = load_guard(options).drift(texts_of(table), options.alpha, min_effect=options.min_effect)
    except UserError:
        raise
    except Exception:  # Python would exit with 1, which a monitor takes for an alarm.
        traceback.print_exc()
        return 3
    print(json.dumps(asdict(drift)), flush=True)
    return int(drift.alarm)
