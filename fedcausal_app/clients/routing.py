"""A ClientApp that gives every kind of our messages to one function."""

from collections.abc import Callable

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp

from fedcausal_app import wire


def route(respond: Callable[[Message, Context], RecordDict | Error]) -> ClientApp:
    def reply(message: Message, context: Context) -> Message:
        try:
            response = respond(message, context)
        except Exception as error:  # sent whole, since Flower would bury the cause in wrappers
            response = wire.pack_error(error)
        return Message(response, reply_to=message)

    app = ClientApp()
    for kind in wire.KINDS:
        category, _, action = kind.partition(".")
        getattr(app, category)(action or "default")(reply)
    return app
