"""docs/extending.md describes the interface that the code has."""

import ast
import inspect
import re

from support import ROOT

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import Ask, LocalRound, ServerRound, ServerState, Update

PAGE = (ROOT / "docs/extending.md").read_text()


def documented(heading):
    """All that the first column of a section's table has in backticks."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\| (`.*?`) \|", section, re.M)
    return {member for cell in cells for member in re.findall(r"`(.*?)`", cell)}


def declared(owner):
    """A class's public attributes by name, and its functions with their arguments and defaults."""
    members = set()
    for node in ast.parse(inspect.getsource(owner)).body[0].body:
        if isinstance(node, ast.AnnAssign):
            members.add(node.target.id)
        elif isinstance(node, ast.FunctionDef) and not re.match(r"_(?!_call__)", node.name):
            for argument in ast.walk(node.args):
                argument.annotation = None
            is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
            members.add(node.name if is_property else f"{node.name}({ast.unparse(node.args)})")
    return members


def test_every_hook_is_there_with_its_real_arguments_and_so_is_every_trait():
    assert documented("Hooks") | documented("Traits") == declared(FedAvg) | {"options_type"}


def test_all_that_a_site_holds_is_there():
    members = {re.sub(r"self(, )?", "", member) for member in declared(LocalRound)}
    assert documented("`local`") == members


def test_all_that_the_server_holds_is_there():
    (call,) = declared(Ask)
    ask = call.replace("__call__(self, ", "ask(")
    assert documented("`server`") == declared(ServerRound) - {"ask"} | {ask}


def test_all_of_the_state_and_of_an_update_is_there():
    members = {f"state.{name}" for name in declared(ServerState)}
    members |= {f"update.{name}" for name in declared(Update)}
    assert documented("`state` and `update`") == members
