import pytest

from actors import simulate
from tests.support.logs import export_jsonl


@pytest.fixture(scope="module")
def expected_export(request, tmp_path_factory):
    """Return the export of the hermit's fault-free run with the options in the test module's `GAME`."""
    log_path = tmp_path_factory.mktemp("expected") / "expected.db"
    simulate("hermit", log=log_path, **request.module.GAME)
    return export_jsonl(log_path)
