"""The libraries' complaints about settings, as messages for users."""

import re
import signal
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch._dynamo.exc import ShortenTraceback

from lightning_ood.errors import UserError

_INTERNALS = re.compile(
    r"(- )?(Does not validate against|Subtypes:|Errors:|Given value|Expected a <class 'NoneType'>|Expected a path but)"
)
_HINTS = {
    "model": "`lightning fit --model.help Classifier` lists the model's options. LanguageModel has fewer.",
    "data": (
        "`lightning fit --data.help BenchmarkData` lists the data's options, or `CustomData` those for your own files, "
        "which need --config custom. A cap is --data.caps.train 100, and an OOD file --data.ood.NAME FILE."
    ),
    "trainer": "`lightning fit --help` lists the Trainer's options.",
}


def parser_error(message: str, pairs: bool) -> UserError:
    """jsonargparse's message without its account of union types, and with a pointer to the right help."""
    lines = [line.strip() for line in message.splitlines()]
    kept = list(dict.fromkeys(line for line in lines if line and not _INTERNALS.match(line)))
    section = re.search(r"\b(model|data|trainer)\b", message)
    hint = _HINTS[section[1]] if section else "`lightning fit --help` starts with the common options."
    hint = "The same command with --help lists the options for sentence pairs." if pairs else hint
    return UserError("\n  ".join(kept) + f"\n{hint}")


@contextmanager
def plain_exits() -> Iterator[None]:
    """Lightning refuses settings with several kinds of exception, some of them only once training runs."""
    try:
        yield
    except UserError:
        raise
    except SIGTERMException as stop:  # It would end the process with 0, which a scheduler takes for success.
        raise SystemExit(128 + signal.SIGTERM) from stop
    except (MisconfigurationException, ValueError, RuntimeError, ImportError) as error:
        if isinstance(error.__cause__, UserError):  # jsonargparse wraps what an optional class raises.
            raise error.__cause__ from None
        if isinstance(error, ShortenTraceback):  # The base of a compiler's failures, Triton's too.
            cause = str(getattr(error, "inner_exception", error)).partition("\n")[0]
            raise UserError(
                f"torch.compile failed: {cause}\nInstall a compiler, or leave out --model.compile."
            ) from error
        *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
        if not raiser.f_globals["__name__"].startswith(("pytorch_lightning.", "lightning_fabric.")):
            raise
        hint = " Without a GPU, use --trainer.accelerator cpu." if "gpu" in str(error).lower() else ""
        raise UserError(f"Lightning refuses these settings: {error}{hint}") from error
