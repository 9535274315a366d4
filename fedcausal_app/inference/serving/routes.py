"""The web application of `fedcausal serve`."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from email.parser import BytesParser
from email.policy import HTTP
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.concurrency import run_in_threadpool

from fedcausal_app.common.data_urls import picture_url
from fedcausal_app.errors import InputError
from fedcausal_app.inference.inputs import Upload, as_case
from fedcausal_app.inference.model import Model
from fedcausal_app.inference.serving import open_inference
from fedcausal_app.inference.serving.application import guarded_app
from fedcausal_app.inference.serving.batcher import Batcher, Served
from fedcausal_app.inference.serving.explanations import Explainer
from fedcausal_app.inference.serving.guard import read_body
from fedcausal_app.inference.serving.metrics import ServerMetrics
from fedcausal_app.inference.serving.open_inference import MOST_IN_A_CASE
from fedcausal_app.inference.serving.predict_page import PAGE

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/1")
_MOST_DECISIVE = 5  # images of a case


def create_app(model: Model, token: str | None = None) -> FastAPI:
    """The application that serves `model`. With a `token`, only health and the page are open."""
    metrics = ServerMetrics(model)
    batcher = Batcher(model, metrics.observe)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        worker = asyncio.create_task(batcher.run())
        yield
        worker.cancel()
        with suppress(asyncio.CancelledError):
            await worker

    def count_refusal(status: int) -> None:
        metrics.responses.labels(status).inc()

    routes = _guarded_routes(model, batcher, metrics)
    app = guarded_app(PAGE, routes, token, count_refusal, lifespan)
    app.include_router(_open_routes())
    return app


def _open_routes() -> APIRouter:
    routes = APIRouter()

    async def health() -> dict[str, bool]:
        return {"live": True, "ready": True}  # it listens only once the model has run

    async def model_health(name: str) -> dict[str, Any]:
        return {"name": name, "ready": True}

    for path in ("/health", "/v2/health/live", "/v2/health/ready"):
        routes.get(path)(health)
    for path in _MODEL_PATHS:
        routes.get(f"{path}/ready")(model_health)

    @routes.get("/v2")
    async def server() -> dict[str, Any]:
        installed = version("fedcausal")
        return {"name": "fedcausal", "version": installed, "extensions": ["binary_tensor_data"]}

    return routes


def _files_of_form(content_type: str, body: bytes) -> dict[str, Upload]:
    """A form's files, by name."""
    form = BytesParser(policy=HTTP).parsebytes(
        f"Content-Type: {content_type}\r\n\r\n".encode() + body
    )
    files: dict[str, Upload] = {}
    for number, part in enumerate(form.iter_parts()):
        if (name := part.get_filename()) and isinstance(
            raw := part.get_payload(decode=True), bytes
        ):
            files[f"{number} {name}" if name in files else name] = Upload(raw)
    if not 0 < len(files) <= MOST_IN_A_CASE:
        raise InputError(f"A case takes 1 to {MOST_IN_A_CASE:,} files: curl -F f=@A -F f=@B")
    return files


def _guarded_routes(model: Model, batcher: Batcher, metrics: ServerMetrics) -> APIRouter:
    routes, explainer = APIRouter(), Explainer(model)

    @routes.get("/about")
    async def about() -> dict[str, Any]:
        said = {"sentences": explainer.sentences(), "cautions": explainer.cautions()}
        return {"task": model.task.name, "classes": model.classes, **said}

    async def predict_all(images: Mapping[str, Any], started: float) -> list[Served]:
        """An answer for each named image. For a model of cases, they are one case."""
        if model.task.has_cases:
            with as_case(images.items()) as case:
                results = [await batcher.predict(case)]
        else:
            results = await asyncio.gather(*map(batcher.predict, images.values()))
        for number, (_, prediction, _) in enumerate(results):
            if prediction.error:
                which = f"image {number}" if len(results) > 1 else "the upload"
                raise InputError(f"Cannot read {which} ({prediction.error}). Send an image file.")
        metrics.responses.labels(200).inc()
        metrics.seconds.observe(time.perf_counter() - started)
        return results

    @routes.post("/predict")
    async def predict(request: Request) -> Response:
        started, kind = time.perf_counter(), request.headers.get("content-type", "")
        if not kind.startswith("multipart/"):
            suffix = ".dcm" if kind.startswith("application/dicom") else ""
            uploads = {f"upload{suffix}": Upload(await read_body(request), suffix)}
        elif model.task.has_cases:
            uploads = await run_in_threadpool(_files_of_form, kind, await read_body(request))
        else:
            raise HTTPException(415, "Send the file itself as the body: curl --data-binary @FILE")
        ((image, prediction, warnings),) = await predict_all(uploads, started)
        answer: dict[str, Any] = {
            "label": prediction.label,
            "confidence": prediction.confidence,
            "probabilities": dict(model.top(prediction, len(model.classes))),
            "unfamiliar": prediction.unfamiliar,
            **({"set": prediction.set} if prediction.set else {}),
            "doubt": explainer.doubt(image, prediction),
            "reason": explainer.reason(prediction),
            "warnings": warnings,
        }
        if prediction.findings is not None:
            answer |= {"findings": prediction.findings, "thresholds": model.thresholds}
        if attention := prediction.attention:
            answer |= {"images": len(attention.names), "decisive": attention.top(_MOST_DECISIVE)}
        if request.query_params.get("picture") == "true" and image.pixels is not None:
            answer["picture"] = picture_url(image.pixels)
        return JSONResponse(answer)

    @routes.get("/metrics")
    def exposition() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def metadata(name: str) -> dict[str, Any]:
        return open_inference.metadata(model, name)

    async def infer(name: str, request: Request) -> Response:
        started, length = time.perf_counter(), request.headers.get(open_inference.HEADER_LENGTH)
        body = await read_body(request)
        asked, images = await run_in_threadpool(open_inference.read_request, body, length, model)
        results = await predict_all({f"image {n}": i for n, i in enumerate(images)}, started)
        answer = open_inference.response(
            model, name, asked, [result.prediction for result in results]
        )
        if warnings := dict.fromkeys(text for result in results for text in result.warnings):
            answer["parameters"] = {"warnings": " ".join(warnings)}
        binary = open_inference.take_binary_outputs(asked, answer)
        plain = JSONResponse(answer)
        if not binary:
            return plain
        header = {open_inference.HEADER_LENGTH: str(len(plain.body))}
        return Response(bytes(plain.body) + binary, 200, header, "application/octet-stream")

    for path in _MODEL_PATHS:
        routes.get(path)(metadata)
        routes.post(f"{path}/infer")(infer)
    return routes
