"""What a run of coding episodes has to show."""

FINISHED_PERCENT = 99
FAILURES = ("wrong_rewards", "wrong_results", "differing_files", "hangs", "other_errors", "failed_faults")
_MUST_BE_ZERO = (
    *FAILURES,
    "finished_commands_run_again",
    "finished_commands_never_run",
    "bytes_left_in_stores",
    "leaked_slots",
    "leaked_processes",
    "leaked_workspaces",
    "processes_after_down",
)
# Without these, the zeros would say nothing.
_MUST_NOT_BE_ZERO = ("recovered", "entries_compared", "most_bytes_in_stores")


def shortfalls(report):
    """The names of the report's figures that fail the run."""
    names = [name for name in _MUST_BE_ZERO if report[name]] + [name for name in _MUST_NOT_BE_ZERO if not report[name]]
    if report["finished"] * 100 < report["episodes"] * FINISHED_PERCENT:
        names.append("finished")
    return names
