"""`fedcausal run`, `resume`, `update`, `new` and `demo`."""

from typing import Annotated

import typer

from fedcausal_app import api
from fedcausal_app.cli import flags
from fedcausal_app.cli.flags import flag
from fedcausal_app.stored.files import user_path


def run(
    context: typer.Context,
    method: Annotated[
        str | None, flag("NAME", "One of `fedcausal list methods`, or module:Class.")
    ] = None,
    data: flags.Data = None,
    target: Annotated[
        list[str] | None, flag("DOMAIN", "Hold out for the test; repeatable.")
    ] = None,
    clients: flags.Clients = None,
    rounds: flags.Rounds = None,
    seed: Annotated[str | None, flag("N", "Seed of every random stream.")] = None,
    backbone: flags.Backbone = None,
    image_size: flags.ImageSize = None,
    preset: flags.Preset = None,
    engine: flags.Engine = None,
    config: flags.Config = None,
    pairs: flags.Pairs = None,
    out: Annotated[str | None, flag("FOLDER", "The run's folder (a new one in runs/).")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and its reasons, and train nothing.")
    ] = False,
    trust_code: flags.TrustCode = False,
) -> None:
    """Train, keep the best round on source validation data, and test it."""
    api.run(**flags.keywords(context))


def resume(
    run: Annotated[str, typer.Argument(help="The run's folder.")],
    rounds: Annotated[str | None, flag("N", "Rounds in all, to extend the run.")] = None,
    engine: flags.Engine = None,
    pairs: flags.Pairs = None,
    trust_code: flags.TrustCode = False,
) -> None:
    """Go on with a run that stopped, or extend a finished one."""
    api.resume(run, rounds=rounds, engine=engine, set=pairs, trust_code=trust_code)


def update(
    run: Annotated[str, typer.Argument(help="The run's folder, which stays as it is.")],
    out: Annotated[str, flag("FOLDER", "The new run's folder.")],
    add: Annotated[list[str] | None, flag("SITE", "A site that joins; repeatable.")] = None,
    remove: Annotated[list[str] | None, flag("SITE", "A site that leaves; repeatable.")] = None,
    reveal: Annotated[
        bool,
        typer.Option("--reveal", help="Let a secure run's sums show the one site that changes."),
    ] = False,
    engine: flags.Engine = None,
    pairs: flags.Pairs = None,
    trust_code: flags.TrustCode = False,
) -> None:
    """Let sites join a run's model, or take their data out of it."""
    api.update(
        run,
        out=out,
        add=add,
        remove=remove,
        reveal=reveal,
        engine=engine,
        set=pairs,
        trust_code=trust_code,
    )


def new(folder: Annotated[str, typer.Argument(help="A new folder.")]) -> None:
    """Write a Flower app of your own, for `flwr run`."""
    from fedcausal_app.engines.bundle import write_new_app

    write_new_app(user_path(folder))
    print(f"Wrote {folder}. Its README.md says how to run it.")


def demo() -> None:
    """Train FedAvg and FedUni on the bundled digits, and show them side by side."""
    from fedcausal_app.engines import launch
    from fedcausal_app.evaluation.tables import percent, scores_of, table
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.experiment.progress import plain_console, showing
    from fedcausal_app.planning.resolve import resolve
    from fedcausal_app.settings import new_run_folder

    folder = new_run_folder("demo")
    methods = ["fedavg", "feduni"]
    scores = []
    for method in methods:
        with showing(results=False) as sink:
            launch(resolve({"method": method, "out": folder / method}), sink)
        scores.append(dict(scores_of(Run(folder / method).result)))

    rows = [
        [name, *(percent(by_test[name]["accuracy"]) for by_test in scores)] for name in scores[0]
    ]
    console = plain_console()
    console.print(table(["Accuracy", *methods], rows))
    console.print(
        "The task is to tell digits 0-4 from 5-9. p is how often a digit has its class's colour:\n"
        "0.85 or more in training, and never at p=0.0. Guessing scores 50%.\n"
        f"Saved in {folder}"
    )
