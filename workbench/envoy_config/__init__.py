"""The Envoy configuration that puts the picker in the request path."""

from typing import Any

from envoy_data_plane.envoy.config.bootstrap import v3 as bootstrap
from envoy_data_plane.envoy.config.core import v3 as core

from workbench.envoy_config import clusters, listeners
from workbench.envoy_config.gateway import Address, Gateway, Management, socket_address
from workbench.envoy_config.listeners import certificate_source

__all__ = ["Address", "Gateway", "Management", "certificate_source", "envoy_config"]


def envoy_config(gateway: Gateway) -> dict[str, Any]:
    resources = bootstrap.BootstrapStaticResources(
        listeners=[listeners.inference(gateway)],
        clusters=[clusters.pickers(gateway), *clusters.picked_pods()],
    )
    config = bootstrap.Bootstrap(static_resources=resources)
    if gateway.fail_open_to:
        resources.clusters.append(clusters.any_pod(gateway.fail_open_to))
    if gateway.certificate_source:
        config.node = core.Node(id="tokenway", cluster="tokenway")  # secret discovery insists on a name
    if gateway.management:
        admin = Address("127.0.0.1", gateway.management.admin_port)
        config.admin = bootstrap.Admin(address=socket_address(*admin))
        resources.listeners.append(listeners.status(Address(gateway.host, gateway.management.status_port)))
        resources.clusters.append(clusters.admin(admin))
    return config.to_dict()
