import io
import json
import sys

import pytest

from envfleet.cli.offers import show_offers
from envfleet.controller.providers.skypilot import bridge
from envfleet.cost import plan
from envfleet.cost.offer import Offer
from envfleet.spec import Spec
from support import ROOT, cli

CHEAP = Offer(0.25, "aws", "us-east-1", "m6i.2xlarge", True, 8, 32)
DEAR = Offer(0.5, "gcp", "us-central1", "n2-standard-8", entry=1)


def spec(**keys):
    return Spec.model_validate({"name": "math", "env": ".", "provider": "skypilot", "servers_per_node": 5, **keys})


def shown(spec, offers):
    file = io.StringIO()
    show_offers(spec, offers, file=file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("keys", "worst"),
    [
        ({}, 18),
        ({"max_lifetime": "2h"}, 1.5),
        ({"nodes": {"min": 2, "max": 4}}, 42),
        ({"nodes": {"min": 2, "max": 4}, "budget": {"hourly": 1}}, 24),
        ({"budget": {"total": 5}}, 5),
    ],
)
def test_the_worst_case_counts_lifetime_growth_and_budgets(keys, worst):
    figures = plan.totals(spec(**{"nodes": 2} | keys), [CHEAP, DEAR])
    assert figures == {"nodes": 2, "hourly_usd": 0.75, "server_hourly_usd": 0.075, "worst_case_usd": worst}


def test_one_unknown_price_makes_the_total_unknown():
    offers = [CHEAP, Offer(None, "kubernetes")]
    assert plan.totals(spec(), offers)["hourly_usd"] is None
    assert "price is unknown" in shown(spec(), offers)
    assert "$0.00" not in shown(spec(), offers)


def test_a_narrow_terminal_loses_no_figure(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    text = shown(spec(nodes=3), [CHEAP, CHEAP, DEAR])
    assert "aws us-east-1 m6i.2xlarge spot 8 32 2 $0.50 $0.050" in " ".join(text.split())
    assert "About $1.00 an hour" in text


def test_without_skypilot_the_message_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bridge.interpreter():
        pytest.skip("SkyPilot is installed here")
    file = tmp_path / "fleet.yaml"
    file.write_text(json.dumps({"name": "math", "env": str(ROOT / "sky/counter"), "provider": "skypilot"}))
    for command in (["plan", file], ["up", file, "-y"]):
        done = cli(*command, check=False)
        assert done.returncode == 1
        assert "envfleet[sky]" in done.stderr and len(done.stderr.splitlines()) == 2
    assert "math" not in cli("status").stdout


@pytest.mark.parametrize(
    "head",
    [
        "#!{plain}\n",
        "#!/bin/sh\n'''exec' \"{spaced}\" \"$0\" \"$@\"\n' '''\n",
        "#!/bin/sh\n'''exec' '{spaced}' \"$0\" \"$@\"\n' '''\n",
        "#!/usr/bin/env bash\nexec pyenv exec sky\n",
    ],
)
def test_skypilots_python_is_found_behind_its_command(tmp_path, monkeypatch, head):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bridge.interpreter():
        pytest.skip("SkyPilot is installed here")
    pythons = {"plain": tmp_path / "a/python3.10", "spaced": tmp_path / "a b/python", "shim": tmp_path / "python"}
    for path in pythons.values():
        path.parent.mkdir(exist_ok=True)
        path.symlink_to(sys.executable)
    (tmp_path / "sky").write_text(head.format(**pythons))
    (tmp_path / "sky").chmod(0o755)
    assert bridge.interpreter() == str(pythons[next((key for key in pythons if f"{{{key}}}" in head), "shim")])
