"""A model behind an OpenAI-compatible chat endpoint."""

import asyncio
import json
import random
from typing import Any

import aiohttp
from yarl import URL

from envfleet.chat import ChatMessage
from envfleet.errors import FleetError, SpecError

ATTEMPTS = 5
MAX_PAUSE = 60.0
MAX_REPLY = 64 * 2**20
_RETRIED_STATUSES = (408, 409, 429)


class Model:
    """A client of one chat endpoint. A failed request raises FleetError, and a wrong key, name or URL SpecError."""

    def __init__(self, url: str, name: str, key: str, sampling: dict[str, Any], timeout: float | None) -> None:
        try:
            base = URL(url)
        except ValueError:
            base = URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise SpecError(f"--model-url {url!r} is not a URL.", hint="Write it like http://localhost:8000/v1.")
        prefix = base.path.rstrip("/").removesuffix("/chat/completions") if base.path.strip("/") else "/v1"
        self.name = name
        self._chat = base.with_path(f"{prefix}/chat/completions").with_query(base.query)
        self._listing = base.with_path(f"{prefix}/models").with_query(base.query)
        self._public_url = self._chat.with_user(None).with_query(None)
        self._sampling, self._key = sampling, key
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {key}"} if key and not base.user else {},
            timeout=aiohttp.ClientTimeout(total=timeout),
            connector=aiohttp.TCPConnector(limit=0),
            trust_env=True,
        )

    async def check(self) -> None:
        """Raise SpecError if nothing answers. Any answer passes, since not every server lists its models."""
        try:
            async with self._http.get(self._listing, timeout=aiohttp.ClientTimeout(total=30)):
                pass
        except (aiohttp.ClientConnectorError, TimeoutError) as error:
            raise SpecError(
                f"Nothing answers at {self._public_url}: {str(error) or 'timed out'}.",
                hint="Start the model's server, or correct --model-url.",
            ) from None
        except aiohttp.ClientError:
            pass

    async def reply(
        self, messages: list[ChatMessage], tools: list[dict[str, Any]]
    ) -> tuple[ChatMessage, str, dict[str, Any]]:
        """The assistant's message, why it stopped, and the tokens used."""
        body = {**self._sampling, "model": self.name, "messages": messages, **({"tools": tools} if tools else {})}
        for attempt in range(1, ATTEMPTS + 1):
            pause = 2**attempt * random.uniform(0.125, 0.25)
            try:
                status, text, retry_after = await self._post(body)
            except (aiohttp.ClientError, TimeoutError) as error:
                problem = f"did not answer ({type(error).__name__})"
            else:
                if status == 200:
                    return self._parse(text)
                problem = f"answered {status}: {(text.replace(self._key, '***') if self._key else text)[:500]}"
                if status in (401, 403, 404, 405):
                    hint = "Check --model-url, --model and --api-key-var."
                    raise SpecError(f"{self._public_url} {problem}", hint=hint, reason="model")
                if status < 500 and status not in _RETRIED_STATUSES:
                    break
                pause = min(float(retry_after), MAX_PAUSE) if retry_after.isdecimal() else pause
            if attempt < ATTEMPTS:
                await asyncio.sleep(pause)
        raise FleetError(f"The model at {self._public_url} {problem}", reason="model")

    async def close(self) -> None:
        """Close the connections."""
        await self._http.close()

    async def _post(self, body: dict[str, Any]) -> tuple[int, str, str]:
        async with self._http.post(self._chat, json=body) as response:
            data = bytearray()
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > MAX_REPLY:
                    raise FleetError(f"The model's reply is over {MAX_REPLY >> 20} MiB.", reason="model")
            return response.status, data.decode(errors="replace"), response.headers.get("Retry-After", "")

    def _parse(self, text: str) -> tuple[ChatMessage, str, dict[str, Any]]:
        try:
            answer = json.loads(text)
            choice = answer["choices"][0]
            message = {key: value for key, value in choice["message"].items() if value not in (None, [])}
            if not all(isinstance(call["function"]["name"], str) for call in message.get("tool_calls", [])):
                raise TypeError
            stop, usage = choice.get("finish_reason") or "stop", dict(answer.get("usage") or {})
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise FleetError(f"{self._public_url} sent no chat completion: {text[:500]}", reason="model") from None
        if stop in ("abort", "error"):  # The server gave up, so half an answer is not the model's own.
            raise FleetError(f"The model at {self._public_url} stopped with reason {stop!r}.", reason="model")
        return {"role": "assistant", "content": None if "tool_calls" in message else "", **message}, stop, usage
