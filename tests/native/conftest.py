import pytest

from tests.support.harness import lacks, run
from tests.support.recorders import why_no_module


@pytest.fixture
def recorded_by(installed):
    """`recorded_by(recorder, setup)` returns a new database that uses that recorder."""
    if obstacle := why_no_module():
        lacks(obstacle)

    def create(recorder, setup, **options):
        dsn = installed(setup, **options)
        run(dsn, "SELECT undodb.set_policy('recorder', %s)", [recorder])
        return dsn

    return create
