"""Save a wandb workspace for runs of lightning_ood. It needs `pip install wandb-workspaces` and a login."""

import sys
from argparse import ArgumentParser
from typing import Any


def workspace(entity: str, project: str) -> Any:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as ws

    def by_epoch(title: str, pattern: str) -> Any:
        return panels.LinePlot(title=title, x="epoch", metric_regex=f"^({pattern})$")

    def pictures(*names: str) -> list[Any]:
        return [panels.MediaBrowser(title=name, media_keys=[f"plots/{name}"], num_columns=1) for name in names]

    sections = {
        "Fine-tuning and the features": [
            by_epoch("Accuracy", "(track|val)/accuracy"),
            by_epoch("AUROC of md_ft", "track/.+/md_ft/auroc"),
            by_epoch("SentLen probe", "probe/sentlen(_chance)?"),
            by_epoch("BShift probe", "probe/bshift(_chance)?"),
            by_epoch("CKA with the pre-trained features", "cka/.+"),
        ],
        "All detectors": [by_epoch(name.upper(), f"track/.+/{name}") for name in ("auroc", "far95", "frr95")],
        "Training": [
            panels.LinePlot(title="Training loss", x="trainer/global_step", y=["train/loss"]),
            by_epoch("Validation loss", "val/loss"),
        ],
        "Results": [
            panels.WeavePanelSummaryTable(table_name=f"tables/{name}") for name in ("detectors", "mistakes", "missed")
        ],
        "Pictures": pictures("dynamics", "histograms", "roc", "coverage", "tsne"),
    }
    return ws.Workspace(
        name="lightning_ood",
        entity=entity,
        project=project,
        sections=[ws.Section(name=name, panels=found, is_open=True) for name, found in sections.items()],
        runset_settings=ws.RunsetSettings(groupby=[ws.Metric("Group")]),
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("entity", help="your wandb user or team")
    parser.add_argument("--project", default="lightning_ood")
    options = parser.parse_args()
    try:
        built = workspace(options.entity, options.project)
    except ModuleNotFoundError as error:
        parser.error(f"{error}. Install it: pip install wandb-workspaces")
    import wandb

    try:
        if not wandb.login(prompt=False, verify=True):
            parser.error("wandb has no API key. Run `wandb login`, or set WANDB_API_KEY.")
        print(built.save().url)
    except wandb.Error as error:
        sys.exit(f"wandb did not save the workspace: {error}")


if __name__ == "__main__":
    main()
