"""What can be checked of the cluster's SQL without Citus, so that CI notices when it no longer fits."""

import re

import pytest

from tests.support.harness import prepare, value
from tests.support.paths import ROOT
from undodb.admin.overlay import overlaid
from undodb.admin.scripts import CLUSTER_LAYERS, install_script, worker_script

pytestmark = pytest.mark.any_postgres

FOLDER = ROOT / "sql" / "cluster"
USUAL = "CREATE OR REPLACE FUNCTION undodb._f(n int) RETURNS int LANGUAGE sql AS $$ SELECT _f.n $$;\n"
WRAPPER = USUAL.replace("_f.n", "undodb._core_f(n)")


def defined(source):
    return set(re.findall(r"CREATE OR REPLACE FUNCTION undodb\.(\w+)", source))


def called(source):
    return set(re.findall(r"undodb\.(_\w+)\(", source))


def layer(name):
    return "".join(path.read_text(encoding="utf-8") for path in (FOLDER / name).glob("*.sql"))


def test_every_function_that_the_cluster_replaces_or_calls_is_there():
    script = worker_script()
    assert called(script) - defined(script) - called(install_script()) == set()
    assert called("".join(map(layer, CLUSTER_LAYERS))) - defined(script) == set()
    assert script.count("undodb._save_shard(TG_RELID)") == 5


def test_a_node_calls_nothing_new_of_the_coordinators():
    assert called(layer("node")) & (defined(layer("coordinator")) - defined(install_script())) == set()


def test_a_wrapped_function_is_kept_under_another_name():
    assert overlaid([USUAL], [WRAPPER], "") == [USUAL.replace("_f", "_core_f"), WRAPPER]


@pytest.mark.parametrize("usual", [USUAL.replace("n int", "n bigint"), USUAL.replace("_f", "_g")])
def test_a_wrapper_that_no_longer_fits_is_an_error(usual):
    with pytest.raises(ValueError, match="replaces _f"):
        overlaid([usual], [WRAPPER], "")


def test_a_database_without_citus_has_none_of_it(empty_dsn):
    query = "SELECT count(*) FROM pg_proc WHERE pronamespace = 'undodb'::regnamespace AND proname = ANY (%s)"
    own = defined("".join(map(layer, CLUSTER_LAYERS))) - defined(install_script())
    assert own
    assert value(prepare(empty_dsn, ""), query, [list(own)]) == 0
