"""Gets secrets to a node without SkyPilot seeing them.

SkyPilot keeps a task's `secrets` in its request database and in a script on the node, and passes that script as an
argument to ssh. So it is given them sealed with the fleet's secret, which travels apart, as an owner-only file.
"""

import base64
import hmac
import json
import os
import shlex
from pathlib import Path

from cryptography.fernet import Fernet

from envfleet.auth import SECRET_VARIABLE

SEALED_VARIABLE = "ENVFLEET_SEALED"
KEY_FILE = "secret"


def seal(secret: str, values: dict[str, str]) -> str:
    """The variables, encrypted with the fleet's secret."""
    return _cipher(secret).encrypt(json.dumps(values).encode()).decode()


def exports(secret: str, sealed: str) -> str:
    """Shell code that exports the fleet's secret and what was sealed."""
    values = json.loads(_cipher(secret).decrypt(sealed)) | {SECRET_VARIABLE: secret}
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in values.items())


def _cipher(secret: str) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hmac.digest(secret.encode(), b"envfleet sealing 1", "sha256")))


if __name__ == "__main__":
    print(exports(Path(KEY_FILE).read_text(), os.environ[SEALED_VARIABLE]))
    os.unlink(KEY_FILE)
