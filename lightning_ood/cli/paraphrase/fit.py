"""`lightning paraphrase fit`."""

import shlex

from lightning_ood.cli.messages import plain_exits
from lightning_ood.cli.paraphrase.parsing import job_of
from lightning_ood.paraphrase.calibration import checked_c
from lightning_ood.paraphrase.fitting import fit_gapx
from lightning_ood.training.run import is_rank_zero


def run(args: list[str]) -> int:
    with plain_exits():
        job = job_of("fit", args, "Train GAPX's four models in turn, test them on each target and save one predictor.")
        done = fit_gapx(job, None if job.config["c"] is None else checked_c(job.config["c"]))
    if is_rank_zero():
        print(f"Score a file of pairs: {shlex.join(['lightning', 'paraphrase', 'score', str(done.path), 'FILE'])}")
    return 0
