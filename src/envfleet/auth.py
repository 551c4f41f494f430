"""Tokens: who may do what on a fleet."""

import os
import secrets
import time
from dataclasses import dataclass
from typing import Any, Literal

import jwt

from envfleet.errors import SpecError, Unauthorized

SECRET_VARIABLE = "ENVFLEET_SECRET"
MIN_SECRET = 32
SKEW = 60.0
_ALGORITHM = "HS256"
_AUDIENCE = "envfleet"

# `viewer` reads status and records. `rollout` acts on one rollout. `trainer` does both, on all, and opens them.
Scope = Literal["admin", "trainer", "rollout", "viewer"]


@dataclass(frozen=True, slots=True)
class Grant:
    """What a verified token allows, and until when."""

    scope: str
    expires: float
    rollout: str = ""

    def require(self, scope: Scope, rollout: str = "") -> None:
        """Raise unless the token is as wide as `scope` and, if it is for one rollout, is for this one."""
        if time.time() > self.expires + SKEW:
            raise Unauthorized("The token has expired.", hint="Get one with `envfleet token`.", reason="expired")
        if self.scope == "admin" or (self.scope == "trainer" and scope != "admin"):
            return
        if self.scope != scope:
            raise Unauthorized(f"This needs a {scope} token, not a {self.scope} token.", reason="scope")
        if scope == "rollout" and self.rollout != rollout:
            raise Unauthorized("The token is for another rollout.", reason="scope")


def new_secret() -> str:
    """A fleet's secret, from which its tokens and certificates are made."""
    return secrets.token_urlsafe(32)


def secret_from_environment() -> str:
    """The secret in $ENVFLEET_SECRET. It is taken out of the environment, so that no child process inherits it."""
    secret = os.environ.pop(SECRET_VARIABLE, "").strip()
    if len(secret) < MIN_SECRET:
        raise SpecError(
            f"{SECRET_VARIABLE} must hold the fleet's secret, of at least {MIN_SECRET} characters.",
            hint="Make one with `openssl rand -hex 32`.",
        )
    return secret


def mint(secret: str, scope: Scope, lifetime: float, *, rollout: str = "", authority: str = "") -> str:
    """A signed token. `authority` is the fleet's certificate, for a holder with no other way to verify servers."""
    now = int(time.time())
    claims = {"aud": _AUDIENCE, "iat": now, "exp": now + int(lifetime), "scope": scope}
    extra = {name: value for name, value in (("rollout", rollout), ("ca", authority)) if value}
    return jwt.encode(claims | extra, secret, _ALGORITHM)


def verify(secret: str, token: str) -> Grant:
    """What a token allows. Raises `Unauthorized` if it is not this fleet's, or not valid now."""
    try:
        claims = jwt.decode(
            token, secret, [_ALGORITHM], audience=_AUDIENCE, leeway=SKEW, options={"require": ["exp", "iat", "scope"]}
        )
    except jwt.ExpiredSignatureError:
        raise Unauthorized(
            f"The token expired {time.time() - peek(token)['exp']:.0f}s ago by the server's clock.",
            hint="Get one with `envfleet token`. If it is new, set both machines' clocks.",
            reason="expired",
        ) from None
    except jwt.ImmatureSignatureError:
        raise Unauthorized(
            f"The token was made {peek(token)['iat'] - time.time():.0f}s in the future by the server's clock.",
            hint="Set both machines' clocks.",
            reason="clock",
        ) from None
    except (jwt.InvalidTokenError, UnicodeError):
        raise Unauthorized("The token is missing or not from this fleet.", hint="See `envfleet token`.") from None
    return Grant(claims["scope"], claims["exp"], claims.get("rollout", ""))


def peek(token: str) -> dict[str, Any]:
    """A token's claims, unverified: for its holder, never for a server's decision."""
    try:
        return jwt.decode(token, options={"verify_signature": False})
    except jwt.InvalidTokenError:
        raise Unauthorized("The token is not a JWT.", hint="Get one with `envfleet token`.") from None
