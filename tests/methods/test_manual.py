"""docs/extending.md describes the interface that the code has."""

import ast
import inspect
import re

import pytest
from support import ROOT

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import Ask, LocalRound, ServerRound, ServerState, Update

PAGE = (ROOT / "docs/extending.md").read_text()


def documented(heading):
    """The first column of the tables in a section."""
    section = PAGE.split(f"# {heading}\n")[1].split("\n## ")[0]
    return {cell.replace("\\|", "|") for cell in re.findall(r"^\| `(.*?)` \|", section, re.M)}


def declared(owner):
    """A class's public attributes by name, and its functions as the source declares them."""
    members = set()
    for node in ast.parse(inspect.getsource(owner)).body[0].body:
        if isinstance(node, ast.AnnAssign):
            members.add(node.target.id)
        elif isinstance(node, ast.FunctionDef) and node.name != "__init__":
            is_property = any("property" in ast.unparse(one) for one in node.decorator_list)
            signature = f"{node.name}({ast.unparse(node.args)}) -> {ast.unparse(node.returns)}"
            members.add(node.name if is_property else signature)
    return members


def test_every_hook_and_trait_is_there_with_its_real_signature():
    assert documented("Hooks") | documented("Traits") == declared(FedAvg) | {"options_type"}


@pytest.mark.parametrize(
    ("name", "owner"), [("local", LocalRound), ("state", ServerState), ("update", Update)]
)
def test_all_that_an_argument_holds_is_there(name, owner):
    assert documented(f"`{name}`") == {re.sub(r"self(, )?", "", one) for one in declared(owner)}


def test_all_that_the_server_holds_is_there():
    (call,) = declared(Ask)
    ask = call.replace("__call__(self, ", "ask(")
    assert documented("`server`") == declared(ServerRound) - {"ask"} | {ask}
