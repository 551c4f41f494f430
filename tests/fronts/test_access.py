import pickle
import re

from envfleet import auth
from fronts.helpers import Api, served_routes
from support import ROOT

OPEN = ("/health", "/dashboard", "/dashboard/{name}")


async def requests(**names):
    """Every route of the balancer but its health check and the dashboard's static files, with its path filled in."""
    routes = sorted(route for route in await served_routes() if route[1] not in OPEN)
    assert len(routes) > 50
    return [
        ("POST" if method == "*" else method, re.sub(r"\{(\w+)\}", lambda name: names.get(name[1], "x"), path))
        for method, path in routes
    ]


async def test_every_route_but_health_refuses_a_missing_or_foreign_token(api):
    assert Api(api.url, "")("GET", "/health")[0] == 200
    for token in ("", auth.mint(auth.new_secret(), "admin", 600)):
        for method, path in await requests(token=token or "none"):
            assert Api(api.url, token)(method, path, X_API_Key=token)[0] == 401, (method, path)
    assert api.busy() == 0


async def test_a_rollout_token_opens_its_rollout_and_no_other(api):
    mine, other = api.ok("POST", "/v1/rollouts"), api.ok("POST", "/v1/rollouts")
    holder = Api(api.url, mine["token"])
    allowed = {
        path
        for method, path in await requests(rollout=other["id"], token=mine["token"])
        if holder(method, path, X_Session_ID=other["id"])[0] != 403
    }
    assert allowed == {"/v1/tools", "/v1/openapi.json", "/v1/link", mine["mcp_path"]}
    own = f"/v1/rollouts/{mine['id']}"
    assert holder.ok("POST", f"{own}/call", {"tool": "add", "args": {"n": 1}})["text"] == "1"
    assert holder("POST", f"{own}/fork")[0] == 403
    assert api.ok("POST", f"/v1/rollouts/{other['id']}/call", {"tool": "add", "args": {"n": 0}})["text"] == "0"


async def test_a_viewer_token_changes_nothing(api, rig):
    rollout, token = api.ok("POST", "/v1/rollouts")["id"], rig.token("viewer")
    for method, path in await requests(rollout=rollout, token=token):
        if method != "GET":
            assert Api(api.url, token)(method, path, X_Session_ID=rollout)[0] == 403, (method, path)
    assert Api(api.url, token).ok("GET", f"/v1/rollouts/{rollout}")["outcome"] == "open"


async def test_no_route_loads_a_pickle(api, tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    body, rollout = pickle.dumps(Marker()), api.ok("POST", "/v1/rollouts")
    for method, path in await requests(rollout=rollout["id"], token=rollout["token"], path="envfleet-bundle.pickled"):
        if method in ("POST", "PUT"):
            status, _ = api(method, path, body, X_Session_ID=rollout["id"])
            assert status < 500, (method, path)
    assert not (tmp_path / "loaded").exists()
    pickle.loads(body)
    assert (tmp_path / "loaded").exists()


def test_only_guests_unpickle_and_only_a_bundle_or_their_own_state():
    source = ROOT / "src" / "envfleet"
    parts = ("balancer", "node", "wire", "runtimes", "guest")
    files = [path for part in parts for path in (source / part).rglob("*.py")]
    users = [path for path in files if re.search(r"(?m)^\s*(import|from) \w*pickle", path.read_text())]
    allowed = ["kinds/bundle.py", "kinds/benchmax.py", "state/saver.py", "state/pickling.py", "state/shared.py"]
    assert set(users) == {source / "guest" / name for name in allowed}
