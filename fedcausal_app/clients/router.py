"""A ClientApp that gives every kind of our messages to one function."""

from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcausal_app.protocol.failures import pack_error
from fedcausal_app.protocol.requests import REQUESTS


def route(respond: Callable[[Message, Context], RecordDict | Error]) -> ClientApp:
    """The ClientApp that answers each request with `respond`, or with its exception."""

    def reply(message: Message, context: Context) -> Message:
        try:
            response = respond(message, context)
        except Exception as error:  # sent whole, since Flower would bury the cause in wrappers
            response = pack_error(error)
        return Message(response, reply_to=message)

    app = ClientApp()
    for kind in REQUESTS:
        category, _, action = kind.partition(".")
        getattr(app, category)(action or "default")(reply)
    return app
