"""Reads a collector's admin address."""

from prometheus_client.parser import text_string_to_metric_families

from forebay.admin.contact import read_contact


def key(collector):
    """The headers of the spool's owner, who may see events."""
    return {"Authorization": f"Bearer {read_contact(collector.spool).key}"}


def admin(collector, path, headers=None, method="GET", body=None):
    return collector.request(method, path, body, headers, port=collector.admin_port)


def status(collector):
    return admin(collector, "/status").json


def metrics(collector):
    """Values by `name` or `name{label=value,...}`, with the labels in order of name."""
    values = {}
    for family in text_string_to_metric_families(admin(collector, "/metrics").body.decode()):
        for sample in family.samples:
            labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
            values[sample.name + (f"{{{labels}}}" if labels else "")] = sample.value
    return values
