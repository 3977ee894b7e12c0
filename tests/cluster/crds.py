"""The custom resources that tests need: our own minimal definitions, or upstream's where at hand."""

from pathlib import Path

import yaml

_UPSTREAM = Path(__file__).resolve().parents[3] / "shared" / "data" / "crds"

# group, version, kind, plural
KINDS = [
    ("inference.networking.k8s.io", "v1", "InferencePool", "inferencepools"),
    ("inference.networking.x-k8s.io", "v1alpha2", "InferenceObjective", "inferenceobjectives"),
    ("inference.networking.x-k8s.io", "v1alpha2", "InferenceModelRewrite", "inferencemodelrewrites"),
    ("llm-d.ai", "v1alpha2", "InferenceObjective", "inferenceobjectives"),
    ("llm-d.ai", "v1alpha2", "InferenceModelRewrite", "inferencemodelrewrites"),
    ("gateway.networking.k8s.io", "v1", "HTTPRoute", "httproutes"),
    ("networking.istio.io", "v1", "DestinationRule", "destinationrules"),
    ("monitoring.coreos.com", "v1", "ServiceMonitor", "servicemonitors"),
    ("monitoring.coreos.com", "v1", "PrometheusRule", "prometheusrules"),
    ("keda.sh", "v1alpha1", "ScaledObject", "scaledobjects"),
    ("networking.gke.io", "v1", "HealthCheckPolicy", "healthcheckpolicies"),
    ("networking.gke.io", "v1", "GCPBackendPolicy", "gcpbackendpolicies"),
]


def definitions():
    """Each CustomResourceDefinition, by its name."""
    return {
        f"{plural}.{group}": _definition(group, version, kind, plural)
        for group, version, kind, plural in KINDS
    }


def _definition(group, version, kind, plural):
    upstream = _UPSTREAM / f"{group}_{plural}.yaml"
    if upstream.is_file():
        return next(filter(None, yaml.safe_load_all(upstream.read_text())))
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = [version, "v1beta1"] if kind == "DestinationRule" else [version]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            # Groups under k8s.io are refused without this annotation.
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [
                {"name": name, "served": True, "storage": name == version, "schema": schema}
                for name in served
            ],
        },
    }
