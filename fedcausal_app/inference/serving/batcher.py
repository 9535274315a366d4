"""Decode uploads, and predict those that wait at the same time as one batch."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from fedcausal_app.common.events import Event, listening
from fedcausal_app.inference.inputs import ImageSource, Read
from fedcausal_app.inference.model import Model, Prediction

_MOST_DECODERS = 4  # each may hold a picture of several hundred MB
Observer = Callable[[Sequence[tuple[Read, Prediction]]], None]


class Served(NamedTuple):
    """An image as it was read, its prediction, and the warnings about how it was read."""

    image: Read
    prediction: Prediction
    warnings: list[str]


class Batcher:
    """Runs the model in one thread. A lone request waits for no other."""

    def __init__(self, model: Model, observe: Observer) -> None:
        self._model, self._observe = model, observe
        self._waiting: asyncio.Queue[tuple[Read, asyncio.Future[Prediction]]] = asyncio.Queue()
        self._decoders = ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_DECODERS))
        self._encoder = ThreadPoolExecutor(1)

    async def predict(self, source: ImageSource) -> Served:
        """Decode one image, and predict it with any others that wait."""
        loop = asyncio.get_running_loop()
        image, warnings = await loop.run_in_executor(self._decoders, self._decode, source)
        if image.error:
            return Served(image, Prediction(None, error=image.error), warnings)
        answer: asyncio.Future[Prediction] = loop.create_future()
        self._waiting.put_nowait((image, answer))
        return Served(image, await answer, warnings)

    async def run(self) -> None:
        """Answer the waiting images, batch after batch, until cancelled."""
        loop = asyncio.get_running_loop()
        with self._decoders, self._encoder:
            while True:
                batch = [await self._waiting.get()]
                while len(batch) < self._model.batch_size and not self._waiting.empty():
                    batch.append(self._waiting.get_nowait())
                images = [image for image, _ in batch]
                work = loop.run_in_executor(self._encoder, self._examine, images)
                await asyncio.wait([work])
                for index, (_, answer) in enumerate(batch):
                    if answer.cancelled():  # its client has gone
                        continue
                    if error := work.exception():
                        answer.set_exception(error)
                    else:
                        answer.set_result(work.result()[index])

    def _decode(self, source: ImageSource) -> tuple[Read, list[str]]:
        events: list[Event] = []
        with listening(events.append):
            (image,) = self._model.read([source], finds_flaws=True)
        return image, [event["text"] for event in events if event["event"] == "warning"]

    def _examine(self, images: list[Read]) -> list[Prediction]:
        examined = list(self._model.examine(images))
        self._observe(examined)
        return [prediction for _, prediction in examined]
