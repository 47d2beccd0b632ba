"""A bad file for --gateway names its line and its fault."""

import re
from datetime import timedelta

import pytest
from mcp import types

from tests.support.paths import ROOT
from undodb._shared.problems import BadInput
from undodb.mcp import gateway
from undodb.mcp.gateway import config, templates
from undodb.mcp.gateway.source import Source
from undodb.mcp.gateway.upstream import Upstream

pytestmark = pytest.mark.any_postgres

SERVER = '# Our servers\n[servers.desk]\ncommand = "desk"\n'
TOOL = f"{SERVER}\n[servers.desk.tools.open]\n"
UNDOABLE = f'{TOOL}tier = "compensable"\n'
LISTING = [
    types.Tool(
        name=name, input_schema={"type": "object", "properties": {argument: {}}, "required": [argument]}
    )
    for name, argument in (("open", "title"), ("close", "id"))
]
CASES = [
    ("", 1, "servers: this key is missing"),
    (f"{SERVER}args = [\n'a'\n'b']", 6, "not valid TOML"),
    (f"{SERVER}args = 'a", 4, "not valid TOML"),
    (f"{SERVER}args = [\n'a',\n2,\n]\ncwd = '.'", 4, "servers.desk.args: this should be a valid string"),
    (f"{SERVER}trustd = true\ncwd = '.'", 4, "Did you mean `trusted`"),
    (f"{SERVER}trusted = 'no'", 4, "valid boolean"),
    (f"{SERVER}url = 'http://127.0.0.1:1'", 2, "either `command` or `url`"),
    (f"{SERVER}env.TOKEN = '${{NO_SUCH_VARIABLE}}'", 4, "NO_SUCH_VARIABLE is not set"),
    (f"{SERVER}['servers'.'a b']\ncommand = 'x'", 4, "letters, digits"),
    (f"{SERVER}prefix = ''\n[servers.b]\ncommand = 'x'\nprefix = ''", 7, "two tools would be named open"),
    (f"{TOOL}tier = 'reversible'\nhold = 5", 6, "'safe', 'compensable' or 'irreversible'"),
    (f"{TOOL}hold = 'soon'", 6, "no length of time"),
    (f"{TOOL}hold = -5", 6, "no length of time"),
    (UNDOABLE, 5, "nothing would take"),
    (f"{TOOL}tier = 'safe'\nwhen = [{{ tier = 'irreversible', arguments.title = 'x' }}]", 5, "strictest"),
    (f"{TOOL}[[servers.desk.tools.open.when]]\ntier = 'safe'\narguments.title.pattern = '('", 8, "regular"),
    (f"{TOOL}when = [{{ tier = 'safe', arguments.titel = 'x' }}]", 6, "Did you mean title"),
    (f"{TOOL}check = 'SELECT %s'", 5, "%(name)s"),
    (f"{SERVER}[servers.desk.tools.opne]", 4, "opne is no tool of this server. Did you mean open"),
    (f"{UNDOABLE}compensate.tool = 'shut'", 7, "shut is no tool"),
    (f"{UNDOABLE}compensate.tool = 'close'", 7, "needs the argument id"),
    (f"{UNDOABLE}compensate.tool = 'close'\ncompensate.arguments.id = '$args.id'", 8, "no argument of open"),
    (f"{UNDOABLE}compensate.tool = 'close'\ncompensate.arguments.id = '$saved'", 8, "$saved is no value"),
]


@pytest.mark.parametrize(("text", "line", "fault"), CASES)
def test_a_fault_is_told_with_its_line(tmp_path, monkeypatch, text, line, fault):
    monkeypatch.setattr(Upstream, "tools", lambda _: LISTING)
    for saved in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        (path := tmp_path / "gateway.toml").write_bytes(saved)
        with (
            pytest.raises(BadInput, match=f"gateway.toml, line {line}: .*{re.escape(fault)}"),
            gateway.opened(path),
        ):
            pass


def test_a_server_that_does_not_start_and_a_file_that_is_no_text(tmp_path):
    path = tmp_path / "gateway.toml"
    for saved, fault in (
        (SERVER.replace('"desk"', '"./absent"').encode(), "line 3: .*cannot be reached: FileNotFoundError"),
        (SERVER.replace('"desk"', '"true"').encode(), "line 3: .*cannot be reached"),
        (b"# a\n# \xe9\n", "line 2: it is not UTF-8"),
        (b"#" * 2_000_000, "over 1 MiB"),
    ):
        path.write_bytes(saved)
        with pytest.raises(BadInput, match=fault), gateway.opened(path):
            pass


def test_only_arguments_that_meet_every_condition_loosen_the_tier():
    conditions = {"amount": {"min": 0, "max": 50}, "currency": ["EUR", "USD"], "test": True}
    entry = config.ToolEntry(when=[{"tier": " Compensable", "arguments": conditions}], hold="1h 30m")
    fitting = {"amount": 50, "currency": "EUR", "test": True}
    assert (entry.tier_of(**fitting, self=1), entry.hold) == ("compensable", timedelta(minutes=90))
    others = [("amount", each) for each in (50.5, -1, "5", True, None, [1, 99], float("nan"))]
    for name, other in [*others, ("currency", "eur"), ("test", 1)]:
        assert entry.tier_of(**fitting | {name: other}) == "irreversible"


def test_templates():
    known = {"result": {"items": [{"id": 7}]}, "key": "k"}
    assert templates.filled({"a": ["$result.items.0.id", "$$key", "$key", 1]}, known) == {
        "a": [7, "$key", "k", 1]
    }
    for lost in ("$result.items.1", "$result.items.id", "$key.x"):
        with pytest.raises(LookupError, match=re.escape(lost)):
            templates.filled(lost, known)


def test_the_pages_examples_are_valid_and_it_names_every_key(tmp_path, monkeypatch):
    page = (ROOT / "docs/gateway.md").read_text(encoding="utf-8")
    for name in re.findall(r"\$\{(\w+)\}", page):
        monkeypatch.setenv(name, "x")
    (path := tmp_path / "gateway.toml").write_text(
        "\n".join(re.findall(r"```toml\n(.*?)```", page, re.DOTALL))
    )
    assert len(config.servers_in(Source(path))) == 2
    assert [key for key in config._KEYS if f"`{key}`" not in page] == []
