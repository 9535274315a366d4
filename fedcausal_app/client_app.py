"""The Flower ClientApp: it hands each message to the site that the message names."""

from flwr.app import Context, Error, Message, RecordDict

from fedcausal_app._flower.environment import quieten_ray_in_simulation
from fedcausal_app.clients.router import route

# Flower's simulation imports this module just before it starts Ray, and offers no other hook.
quieten_ray_in_simulation()


def _respond(message: Message, context: Context) -> RecordDict | Error:
    kind, node = message.metadata.message_type, context.node_config
    # Imported late, as a deployed node starts a process for each message, and that needs no torch.
    if "profile" in node:
        from fedcausal_app.deployment.site.relay import relay

        return relay(str(node["profile"]), context.run_id, kind, message.content)
    from fedcausal_app.clients.simulated import serve_simulated

    return serve_simulated(kind, message.content, node)


app = route(_respond)
