"""The Flower ClientApp: it hands each message to the site that the message names."""

from collections.abc import Callable

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedcausal_app import wire
from fedcausal_app.clients.site import Host, serve
from fedcausal_app.engines.quiet_ray import quieten_ray_in_simulation
from fedcausal_app.errors import InputError
from fedcausal_app.wire import Parcel

# Flower's simulation imports this module just before it starts Ray, and offers no other hook.
quieten_ray_in_simulation()

app = ClientApp()


def _reply(message: Message, action: Callable[[Host, Parcel], Parcel]) -> Message:
    try:
        request = Parcel.unpack(message.content)
        return Message(serve(request, action).pack(), reply_to=message)
    except Exception as error:  # sent whole, since Flower would bury the cause in wrappers
        return Message(wire.pack_error(error), reply_to=message)


@app.query("roll_call")
def roll_call(message: Message, context: Context) -> Message:
    def describe(host: Host, _: Parcel) -> Parcel:
        node = context.node_config
        if "partition-id" not in node or "num-partitions" not in node:
            raise InputError("Give each node `partition-id` and `num-partitions` in --node-config.")
        return host.roll_call(int(node["partition-id"]), int(node["num-partitions"]))

    return _reply(message, describe)


@app.query("ask")
def answer(message: Message, context: Context) -> Message:
    return _reply(message, Host.answer)


@app.train()
def train(message: Message, context: Context) -> Message:
    return _reply(message, Host.train)


@app.evaluate()
def validate(message: Message, context: Context) -> Message:
    return _reply(message, Host.validate)


@app.evaluate("test")
def test(message: Message, context: Context) -> Message:
    return _reply(message, Host.test)
