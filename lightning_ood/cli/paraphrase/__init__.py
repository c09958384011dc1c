"""`lightning paraphrase`: GAPX."""

from importlib import import_module

from lightning_ood.errors import unknown

_COMMANDS = {
    "fit": "train GAPX's four models in turn, test them on each target and save one predictor",
    "evaluate": "print finished runs as a table of sources against targets, or add targets to them",
    "score": "say for each row of a file whether its two sentences mean the same",
    "rca": "measure how far each target is from the source",
}


def run(args: list[str]) -> int:
    command, *rest = args or ["--help"]
    if command in ("-h", "--help"):
        commands = "\n".join(f"  {name:10}{summary}" for name, summary in _COMMANDS.items())
        print(
            f"usage: lightning paraphrase COMMAND [options]\n\ncommands:\n{commands}\n\n"
            "Start with `lightning paraphrase fit --config quickstart`."
        )
        return 0
    if command not in _COMMANDS:
        raise unknown("paraphrase command", command, _COMMANDS)
    return int(import_module(f"{__name__}.{command}").run(rest))
