"""What `envfleet check` can learn from the clouds, with nothing rented."""

from collections.abc import AsyncIterator

from envfleet import faults
from envfleet.controller import offer_choice
from envfleet.controller.providers.skypilot import image_hosts, market, resources
from envfleet.controller.providers.skypilot.bridge import INSTALL, interpreter, temporary_bridge
from envfleet.controller.providers.skypilot.driver.messages import Check, Finding
from envfleet.spec import Spec

_WAIT = 300
_MAX_PLACES = 8


async def findings(spec: Spec) -> AsyncIterator[Finding]:
    """What stands in the way of the first launch in each place that the fleet would start in.

    A machine with no SkyPilot or no credentials gets only a note, since a spec is often checked far from its launch.
    """
    image_hosts.require_workable(spec)
    sandbox = image_hosts.sandbox_wanted(spec)
    if interpreter() is None:
        yield Finding(verdict="note", text=f"not asked, since SkyPilot is not installed. {INSTALL}")
        return
    async with temporary_bridge() as bridge:
        found = await market.survey(bridge, spec)
        if found.problem:
            has_no_account = faults.of(found.problem) is faults.CREDENTIALS and not found.skipped
            yield Finding(verdict="note" if has_no_account else "problem", text=str(found.problem))
            return
        for note in found.notes:
            yield Finding(verdict="note", text=note)
        usable = offer_choice.usable(found.offers, spec.budget)
        chosen = offer_choice.first_nodes(usable, spec)
        places = {(offer.entry, offer.cloud, offer.whole_region): offer for offer in chosen}
        for offer in list(places.values())[:_MAX_PLACES]:
            choices = resources.choices(spec, resources.entries(spec)[offer.entry])
            request = Check(op="check", choices=choices, target=market.target(offer), sandbox=sandbox)
            for finding in await bridge.ask(request, _WAIT):
                yield finding
