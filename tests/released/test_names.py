"""Every public name of the release is still here. More may have been added."""

import ast
import json

import pytest

import envfleet
from envfleet import faults
from released import surface
from released.helpers import HERE

RELEASED = json.loads((HERE / "names.json").read_text())


@pytest.fixture(scope="module")
def probe(tmp_path_factory, scratch_home):
    with surface.Probe.started(tmp_path_factory.mktemp("probed")) as probe:
        yield probe


def missing(part, found):
    return sorted(set(RELEASED[part]) - set(found))


def spelled(default):
    """A default as text. 600 and 600.0 are the same."""
    return ast.unparse(default).removesuffix(".0")


def parsed(signature):
    """Each parameter's name to its kind, its position if it has one, and its default."""
    args = ast.parse(f"def _{signature}: ...").body[0].args
    ordered = [*args.posonlyargs, *args.args]
    defaults = [None] * (len(ordered) - len(args.defaults)) + args.defaults
    found = {
        arg.arg: ("either" if arg in args.args else "positional", place, default and spelled(default))
        for place, (arg, default) in enumerate(zip(ordered, defaults, strict=True))
    }
    for arg, default in zip(args.kwonlyargs, args.kw_defaults, strict=True):
        found[arg.arg] = ("keyword", None, default and spelled(default))
    return found | {stars: (stars, None, "empty") for stars, arg in (("*", args.vararg), ("**", args.kwarg)) if arg}


def accepts_as_before(before, now):
    if now is not None and before in (now, "attribute"):
        return True
    if now in (None, "attribute"):
        return False
    old, new = parsed(before), parsed(now)
    return old.items() <= new.items() and all(new[name][2] for name in new.keys() - old.keys())


def broken(part, found):
    pairs = {name: (before, found.get(name)) for name, before in RELEASED[part].items()}
    return {name: pair for name, pair in pairs.items() if not accepts_as_before(*pair)}


def test_a_signature_may_gain_optional_parameters_and_nothing_else():
    before = "(a, b=1, *, c=2)"
    assert accepts_as_before(before, "(a, b=1, d=None, *, e=0, c=2, **more)")
    changed = ["(z, b=1, *, c=2)", "(a, b=0, *, c=2)", "(a, *, b=1, c=2)", "(a, d=0, b=1, *, c=2)", "(a, b=1)"]
    assert not any(accepts_as_before(before, now) for now in [*changed, "(a, b=1, *, c=2, d)", "attribute", None])


def test_exports_keep_their_members_and_parameters():
    assert broken("exports", surface.exports()) == {}


def test_errors_stay_fleet_errors_with_their_default_reasons():
    assert missing("errors", surface.errors()) == []


def test_every_released_reason_is_a_known_fault():
    assert missing("reasons", {reason for _, reason in faults.FAULTS}) == []


def test_commands_keep_their_flags():
    assert missing("commands", surface.commands({line.split()[0] for line in RELEASED["commands"]})) == []


def test_the_spec_keeps_its_keys_and_choices(tmp_path):
    assert missing("spec_keys", surface.spec_keys(tmp_path)) == []


async def test_the_async_client_keeps_its_members_and_parameters(probe):
    assert broken("async_members", await surface.async_members(probe.name)) == {}


def test_the_sync_client_keeps_its_members_and_parameters(probe):
    assert broken("sync_members", surface.sync_members(probe.name)) == {}


def test_the_sync_client_takes_a_token_by_keyword(probe):
    with envfleet.sync.connect(probe.url, token=probe.token) as fleet:
        assert fleet.status()["name"] == probe.name


def test_routes_outside_v1_still_reach_a_handler(probe):
    assert missing("routes", probe.routed(RELEASED["routes"])) == []


def test_an_absent_route_or_method_does_not_count_as_reached(probe):
    assert probe.routed(["GET /absent", "GET /{environment}/absent", "POST /health"]) == []


@pytest.mark.parametrize("part", ["openapi", "metrics", "node_states", "status_keys", "cost_keys", "record_keys"])
def test_a_running_fleet_still_gives_every_name(probe, part):
    assert missing(part, getattr(probe, part)()) == []
