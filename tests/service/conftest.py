from contextlib import closing

import pytest

from tests.service.serving import Service


@pytest.fixture(scope="module")
def service(llama, tmp_path_factory):
    with closing(Service(tmp_path_factory.mktemp("service"), llama)) as service:
        yield service.start()
