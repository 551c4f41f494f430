"""Where the driver's process starts."""

from .surroundings import leave_deleted_folder, send_prints_to_log


def main() -> None:
    """Prepare the process, and serve the bridge."""
    replies = send_prints_to_log()
    leave_deleted_folder()
    from .serve import Driver  # Only now: importing SkyPilot may print, and reads the working folder.

    Driver(replies).run()
