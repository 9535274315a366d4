"""What `serve` and `label` share: an open page, guarded routes, and errors as JSON."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.requests import ClientDisconnect

from fedcausal_app.errors import InputError
from fedcausal_app.inference.serving.guard import check_caller
from fedcausal_app.inference.serving.pages import WebPage


def guarded_app(
    page: WebPage,
    routes: APIRouter,
    token: str | None,
    count_refusal: Callable[[int], None] = lambda status: None,
    lifespan: Any = None,
) -> FastAPI:
    """An application whose `routes` answer only the callers that `check_caller` lets in.

    Args:
        count_refusal: Gets the status of each POST that is refused.
        lifespan: As FastAPI takes it.
    """

    async def guard(request: Request, response: Response) -> None:
        check_caller(request, token)
        response.headers["Cache-Control"] = "no-store"  # it may hold a patient's image

    # The generated API pages would load scripts from the internet.
    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(routes, dependencies=[Depends(guard)])

    @app.get("/")
    async def home() -> Response:
        return page.response(bool(token))

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, InputError | ClientDisconnect):
            error = HTTPException(400, str(error))
        elif not isinstance(error, AnyHTTPException):  # its text could quote the image's tags
            error = HTTPException(500, "The model failed. The server's log says why.")
        if request.method == "POST":
            count_refusal(error.status_code)
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    for kind in (AnyHTTPException, InputError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, refuse)
    return app
