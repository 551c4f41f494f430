"""The checks of the coding episodes can fail."""

import asyncio
import subprocess
import sys

import pytest

from chaos.coding import listings
from chaos.coding.journal import Journal
from chaos.coding.programs import WHEEL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GNU find")


@pytest.mark.parametrize(
    ("change", "differing"),
    [
        ("true", set()),
        ("echo b >file; touch -r twin file", {"./file"}),
        ("chmod 600 file", {"./file"}),
        ("touch -d '2001-01-01 00:00:00.001' file", {"./file"}),
        ("ln -sf twin link; touch -hr twin link", {"./link"}),
        ("ln -f twin file", {"./file", "./twin"}),
        ("rmdir empty", {"./empty"}),
        ("SCRATCH=other", {listings.SHELL}),
    ],
)
def test_a_listing_shows_each_kind_of_change(tmp_path, change, differing):
    listing, same_times = listings.command("."), "touch -hd 2001-01-01"
    make = f"echo a | tee file twin >{WHEEL}; chmod 644 *; ln -s file link; mkdir empty; {same_times} . *"
    script = f"{make}; {listing}; echo cut; {change}; {same_times} .; {listing}"
    printed = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, text=True)

    before, after = map(listings.parse, printed.split("cut\n"))
    assert set(before.differences(after)) == differing


async def test_the_journal_tells_a_finished_command_from_one_in_flight():
    async def run(name):
        process = await asyncio.create_subprocess_exec("bash", "-c", journal.command(name))
        assert await process.wait() == 0

    journal = Journal("127.0.0.1")
    async with journal.serving():
        for name in ("once", "interrupted", "interrupted", "interrupted", "repeated"):
            await run(name)
        for name in ("once", "interrupted", "repeated", "skipped"):
            journal.finished(name)
        await run("repeated")

    assert journal.audit() == {
        "commands_finished": 4,
        "finished_commands_run_again": 1,
        "finished_commands_never_run": 1,
        "commands_in_flight_run_again": 2,
    }
