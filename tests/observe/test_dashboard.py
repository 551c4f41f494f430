"""The page in a real browser. It updates on its own clock, so every check waits for its condition."""

import asyncio
import os
import subprocess
import sys

import pytest

import envfleet
from envfleet import auth, tls
from observe.browser import CHROMIUM, open_page
from observe.notes import report_cost
from rig import Rig
from support import ROOT, cli, eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")]

NOISY = ROOT / "tests/observe/noisy"
HOSTILE = '"></pre><img id=planted src=x onerror="window.struck=1"><script>window.struck=1</script>'


@pytest.fixture
async def page(tmp_path):
    async with open_page(tmp_path / "profile") as page:
        yield page


async def test_hostile_text_stays_text_and_the_token_stays_out_of_urls(tmp_path, page):
    with Rig(tmp_path, NOISY, servers_per_node=2) as rig:
        async with rig.connect() as fleet:
            async with fleet.rollout() as failed:
                await failed.call("shout", {"text": HOSTILE})
                await failed.call(HOSTILE, {HOSTILE: HOSTILE})
                with pytest.raises(envfleet.RewardError):
                    await failed.reward(HOSTILE, "raise")
            async with fleet.rollout() as scored:
                await scored.reward(HOSTILE, 0.5)

        token = rig.token("viewer")
        await page.send("Page.navigate", url=f"{rig.url}/dashboard#token={token}")
        await page.wait_for_text("#rollouts tr:nth-child(2)", f"{HOSTILE} 0.5")
        await page.wait_for_text("#rollouts tr:first-child", failed.id)
        await page.wait_for_text("#rollouts tr:first-child td:nth-child(8)", " MiB")
        await page.wait_for_text("#failing", "1 failed in the reward")
        await page.evaluate("document.querySelector('#rollouts button').click()")
        for place in ("li:first-child pre:last-child", "li:last-child b", "> pre:first-of-type", "> pre:last-of-type"):
            await page.wait_for_text(f"#record-body {place}", HOSTILE[:40])

        assert await page.evaluate("[!!window.struck, !!document.querySelector('#planted'), location.hash]") == [
            False,
            False,
            "",
        ]
        assert not page.events("Runtime.exceptionThrown")
        assert not [event for event in page.events("Log.entryAdded") if event["entry"]["source"] == "security"]
        urls = [event["request"]["url"] for event in page.events("Network.requestWillBeSent")]
        assert urls and all(url.startswith((f"{rig.url}/dashboard", "data:")) and token not in url for url in urls)
        # Even a later mistake in the page's own code could not turn text into markup.
        assert (
            await page.evaluate("try { document.body.innerHTML = '<b>' } catch (error) { error.name }") == "TypeError"
        )


async def test_the_page_follows_a_fleet_through_a_queue_and_failures(tmp_path, page):
    with Rig(tmp_path, NOISY, servers_per_node=1) as rig:
        await page.send("Page.navigate", url=f"{rig.url}/dashboard/")
        await page.wait_for_text("#notice", "needs a token")
        await page.evaluate("location.hash = 'token=wrong'")
        await page.wait_for_text("#notice", "not valid here")
        await page.evaluate(f"location.hash = 'token={rig.token('viewer')}'")
        await page.wait_for_text("#failing", "Nothing")

        async with rig.connect() as fleet:
            await report_cost(fleet, spent_usd=3.25, hourly_usd=1, budget_usd=20)
            holder = await fleet.rollout()
            waiter = asyncio.ensure_future(fleet.rollout())
            await page.wait_for_text("#bottleneck", "1 waiting now")
            await page.wait("document.querySelectorAll('#nodes .busy').length == 1")
            await page.wait_for_text("#spend", "spent $3.25")
            await page.wait_for_text("#spend", "budget $20.00")

            async def all_lines_drawn():
                # Latency is drawn only for calls that fall between two samples, so the calls go on until it is.
                await holder.call("bash", {"command": "sleep 0.2"})
                return await page.evaluate("document.querySelectorAll('#plots path[d^=M]').length") == 8

            await eventually(all_lines_drawn)
            await page.wait_for_text("#tools", "bash")

            waiter.cancel()
            await asyncio.wait([waiter])
            rig.nodes[0].kill()
            await page.wait_for_text("#failing", "1 node down")

        rig.balancer.kill()
        await page.wait_for_text("#notice", "does not answer")
        assert not page.events("Runtime.exceptionThrown")


async def test_the_command_links_to_a_fleet_behind_tls_with_a_viewer_token(tmp_path, page):
    with Rig(tmp_path, NOISY, servers_per_node=1) as rig:
        # This spelling of the loopback address is not recognised as one, so the balancer uses TLS.
        _, url = rig.start_balancer("--host", "127.1", "--name", "far")
        url = url.replace("http:", "https:")
        wide = auth.mint(rig.secret, "trainer", 3600, authority=tls.authority(rig.secret))
        refused = cli("dashboard", url, env=os.environ | {"ENVFLEET_TOKEN": wide}, check=False)
        assert refused.returncode and "--scope viewer" in refused.stderr and not refused.stdout

        command = [sys.executable, "-m", "envfleet", "dashboard", url, "--no-browser"]
        variables = os.environ | {auth.SECRET_VARIABLE: rig.secret}
        with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as process:
            try:
                link = process.stdout.readline().strip()
                token = link.partition("#token=")[2]
                assert link.startswith("http://127.0.0.1:") and auth.verify(rig.secret, token).scope == "viewer"
                await page.send("Page.navigate", url=link)
                await page.wait_for_text("#name", "far")
            finally:
                process.kill()
    assert not any(token in log.read_text() for log in tmp_path.glob("*.log"))
