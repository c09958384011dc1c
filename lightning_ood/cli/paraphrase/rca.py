"""`lightning paraphrase rca`."""

from lightning_ood.cli.messages import plain_exits
from lightning_ood.cli.paraphrase.parsing import job_of
from lightning_ood.paraphrase.rca import RcaSettings, measure_rca


def run(args: list[str]) -> int:
    with plain_exits():
        job = job_of("rca", args, "Measure RCA*, the distance from the source to each target, with the classifier.")
        measure_rca(job, RcaSettings(**job.config["rca"]))
    return 0
