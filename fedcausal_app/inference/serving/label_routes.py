"""The web application of `fedcausal label`."""

from typing import Any

from fastapi import APIRouter, FastAPI, Request
from pydantic import BaseModel, ValidationError

from fedcausal_app.common.data_urls import picture_url
from fedcausal_app.errors import InputError
from fedcausal_app.inference.labelling import Labelling
from fedcausal_app.inference.serving.application import guarded_app
from fedcausal_app.inference.serving.guard import read_body
from fedcausal_app.inference.serving.label_page import PAGE


class _Change(BaseModel):
    step: int  # how many answers there were when the page got its picture
    label: str = ""


def create_app(labelling: Labelling, command: str, token: str | None = None) -> FastAPI:
    """The application that asks for labels. `command` is shown when there are enough.

    Its routes never wait between reading and changing the answers, so they need no lock.
    """
    routes = APIRouter()

    @routes.get("/state")
    async def state() -> dict[str, Any]:
        current = labelling.current()
        return {
            "classes": labelling.classes,
            "count": labelling.count,
            "labelled": labelling.labelled,
            "step": len(labelling.answers),
            "last": next(reversed(labelling.answers.values()), None),
            "picture": current and picture_url(current[1]),
            "command": command,
        }

    async def change_in(request: Request) -> _Change:
        try:
            change = _Change.model_validate_json(await read_body(request))
        except ValidationError:
            raise InputError("Send JSON with `step` and `label`.") from None
        if change.step != len(labelling.answers):
            raise InputError("Another page has gone on in the meantime. Load this one again.")
        return change

    @routes.post("/answer")
    async def answer(request: Request) -> dict[str, Any]:
        labelling.answer((await change_in(request)).label)
        return await state()

    @routes.post("/undo")
    async def undo(request: Request) -> dict[str, Any]:
        await change_in(request)
        labelling.undo()
        return await state()

    return guarded_app(PAGE, routes, token)
