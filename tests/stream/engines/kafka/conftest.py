"""Deployments for the Kafka tests."""

import pytest

from tests.stream.engines.kafka.deployment import Deployment


@pytest.fixture(params=["kafka", "faust"])
def engine(request):
    """The name of each Kafka engine in turn."""
    return request.param


@pytest.fixture
def deployment(address, pagecast, engine):
    """A new `Deployment` of `engine` on the shared broker, without topics."""
    with Deployment(address, pagecast, engine) as deployment:
        yield deployment
