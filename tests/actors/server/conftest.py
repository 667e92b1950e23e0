import pytest

from tests.support.openenv_server import start_server
from tests.support.processes import ProcessRunner


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    """Yield the URL of a shared server with the default options."""
    with ProcessRunner(tmp_path_factory.mktemp("server")) as process_runner:
        yield start_server(process_runner).url
