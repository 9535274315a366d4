"""`fedcausal run` and `fedcausal demo`."""

from typing import Annotated, Any

import typer

from fedcausal_app import api


def _not_blank(value: Any) -> Any:
    """`--target "$UNSET"` must not quietly train on the domain that was to be held out."""
    given = [value] if isinstance(value, str) else value or []
    if not all(text.strip(", ") for text in given):
        raise typer.BadParameter("it is empty. Give a value, or leave the flag out.")
    return value


def _flag(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, callback=_not_blank)


# Every flag is taken as text, so that the schema alone checks values and words the errors.
def run(
    method: Annotated[
        str | None, _flag("NAME", "One of `fedcausal list methods`, or module:Class.")
    ] = None,
    data: Annotated[
        str | None, _flag("DATA", "A folder, a CSV manifest or a card (colored-digits).")
    ] = None,
    target: Annotated[
        list[str] | None, _flag("DOMAIN", "Hold out for the test; repeatable.")
    ] = None,
    clients: Annotated[str | None, _flag("N", "Training sites in all.")] = None,
    rounds: Annotated[str | None, _flag("N", "Rounds of training.")] = None,
    seed: Annotated[str | None, _flag("N", "Seed of every random stream.")] = None,
    backbone: Annotated[str | None, _flag("NAME", "One of `fedcausal list backbones`.")] = None,
    image_size: Annotated[str | None, _flag("PX", "Side of the images.")] = None,
    preset: Annotated[str | None, _flag("NAME", "cpu or paper.")] = None,
    engine: Annotated[str | None, _flag("NAME", "ray (default) or inline.")] = None,
    config: Annotated[str | None, _flag("FILE", "A YAML file of settings.")] = None,
    pairs: Annotated[
        list[str] | None,
        _flag("KEY=VALUE", "Any of `fedcausal list settings`; repeatable.", "--set"),
    ] = None,
    out: Annotated[str | None, _flag("FOLDER", "The run's folder (a new one in runs/).")] = None,
) -> None:
    """Train, keep the best round on source validation data, and test it."""
    api.run(
        method=method,
        data=data,
        target=target or None,
        clients=clients,
        rounds=rounds,
        seed=seed,
        backbone=backbone,
        image_size=image_size,
        preset=preset,
        engine=engine,
        config=config,
        set=pairs,
        out=out,
    )


def demo() -> None:
    """Train FedAvg and FedUni on the bundled digits, and show them side by side."""
    from fedcausal_app.engines import launch
    from fedcausal_app.experiment.folder import Run
    from fedcausal_app.experiment.progress import plain_console, showing
    from fedcausal_app.experiment.tables import percent, scores_of, table
    from fedcausal_app.settings import new_run_folder, resolve

    folder, methods, scores = new_run_folder("demo"), ["fedavg", "feduni"], []
    for method in methods:
        with showing(results=False) as report:
            launch(resolve({"method": method, "out": folder / method}), report)
        scores.append(dict(scores_of(Run(folder / method).result)))

    rows = [[name, *(percent(one[name]["accuracy"]) for one in scores)] for name in scores[0]]
    console = plain_console()
    console.print(table(["Accuracy", *methods], rows))
    console.print(
        "The task is to tell digits 0-4 from 5-9. p is how often a digit has its class's colour:\n"
        "0.85 or more in training, and never at p=0.0. Guessing scores 50%.\n"
        f"Saved in {folder}"
    )
