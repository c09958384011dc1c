"""Check that the package works on this machine's GPU: run the GPU tests, then time training and encoding beside a
plain Hugging Face loop, and write a short report. It needs no network and no data. The exit code is 1 if a step fails.
"""

import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
TEST_SECONDS = 300

# By the name that is imported, what the steps need. The package's other dependencies may be absent.
_NEEDED = {
    "charset_normalizer": "charset-normalizer",
    "filelock": "filelock",
    "jinja2": "jinja2",
    "matplotlib": "matplotlib",
    "pyarrow": "pyarrow",
    "pytest": "pytest",
    "pytorch_lightning": "pytorch-lightning",
    "sklearn": "scikit-learn",
    "torch": "torch",
    "transformers": "transformers",
}


def main() -> int:
    parser = ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    parser.add_argument(
        "--device",
        choices=["cuda", "cpu"],
        default="cuda",
        help="cuda (default): the first visible GPU; cpu: a tiny trial run",
    )
    parser.add_argument("--output", type=Path, default="gpu_check.md", help="the report (default: gpu_check.md)")
    options = parser.parse_args()
    if sys.version_info < (3, 11):  # noqa: UP036 (No installer has checked it.)
        parser.exit(2, f"error: {sys.executable} is Python {platform.python_version()}. Use 3.11 or newer.\n")
    if missing := dict.fromkeys(package for module, package in _NEEDED.items() if not find_spec(module)):
        names = " ".join(f"'{package}'" for package in missing)
        first = " First choose a torch for your driver: see docs/gpu.md." if "torch" in missing else ""
        parser.exit(2, f"error: {sys.executable} lacks some packages.{first} Add them with: pip install {names}\n")

    os.environ["HF_HUB_OFFLINE"] = "1"  # So a hidden download fails here too, as it would on a compute node.
    os.environ["SLURM_JOB_NAME"] = "interactive"  # By this name Lightning knows not to wait for a job's other tasks.
    from lightning_ood.encoders.devices import find_device
    from lightning_ood.errors import UserError

    try:
        find_device(options.device)
        options.output.parent.mkdir(parents=True, exist_ok=True)
        report = options.output.open("w", encoding="utf-8")
    except UserError as error:
        cause = "\n".join(str(error).splitlines()[:2])
        parser.exit(2, f"error: {cause}\nOn a login node, ask for a GPU: srun --gres=gpu:1 scripts/gpu_check\n")
    except OSError as error:
        parser.exit(2, f"error: {error}\n")
    failed: list[str] = []
    with report, tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTNING_OOD_CACHE"] = folder
        for line in _report(options.device, Path(folder), failed):
            print(line, flush=True)
            print(line, file=report, flush=True)  # What was found is kept if the job's time runs out.
    print(f"\nThe report is in {options.output}")
    return int(bool(failed))


def _report(device: str, folder: Path, failed: list[str]) -> Iterator[str]:
    """The report's lines, as they become known. The name of each step that fails is added to `failed`."""
    start = time.monotonic()
    yield from ["# GPU check", "", *_machine(device)]
    for name, step in {"Tests": _tests, "Speed": _speed}.items():
        yield from ["", f"## {name}", ""]
        try:
            yield from step(device, folder)
        except Exception as error:  # The next step may still tell something.
            if not isinstance(error, _TestsFailed):
                traceback.print_exc()
            failed.append(name)
            yield f"\n{type(error).__name__.lstrip('_')}: {error}"
    outcome = f"Failed ({', '.join(failed).lower()})" if failed else "Passed"
    caveat = " No GPU was checked." if device == "cpu" else ""
    yield f"\n**{outcome}** in {time.monotonic() - start:.0f} seconds.{caveat}"


def _machine(device: str) -> list[str]:
    import torch

    name = f"No GPU: a trial on the CPU ({platform.machine()}), whose times mean nothing"
    if device == "cuda":
        card = torch.cuda.get_device_properties(0)
        name = f"{card.name}, {card.total_memory / 2**30:.0f} GiB, compute capability {card.major}.{card.minor}"
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
            name += f", driver {subprocess.check_output(query, text=True, timeout=30).strip()}"
    packages = ", ".join(f"{package} {version(package)}" for package in ("transformers", "pytorch-lightning"))
    return [f"- {name}", f"- Python {platform.python_version()}, torch {torch.__version__}, {packages}"]


class _TestsFailed(Exception):
    pass


def _tests(device: str, folder: Path) -> Iterator[str]:
    results = folder / "tests.xml"
    line = [sys.executable, "-m", "pytest", "tests/test_gpu.py", f"--device={device}", f"--junitxml={results}"]
    line += ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", f"--basetemp={folder / 'tests'}"]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    code = subprocess.run(line, cwd=ROOT, env=environment, stdout=sys.stderr, timeout=TEST_SECONDS).returncode
    passed = 0
    for test in ElementTree.parse(results).iter("testcase") if results.is_file() else ():
        outcomes = [each for each in test if each.tag in ("failure", "error", "skipped")]
        passed += not outcomes
        for outcome in outcomes:
            cause = outcome.get("message", "").partition("\n")[0]
            yield f"- {outcome.tag}: `{test.get('name')}`: {cause}"
    yield f"- {passed} passed"
    if code or not passed:
        raise _TestsFailed(f"pytest ended with exit code {code}. Its output has the details.")


def _speed(device: str, folder: Path) -> Iterator[str]:
    from benchmarks.gpu_check.speed import table

    return table(device, folder)
