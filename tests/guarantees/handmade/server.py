"""An MCP server with no library. It takes one request at a time, and dies on a tool that it lacks."""

import json
import os
import subprocess
import sys
import time


def said(text):
    return json.dumps({"jsonrpc": "2.0", "id": "ID", "result": {"content": [{"type": "text", "text": text}]}})


def sleep(seconds):
    time.sleep(seconds)
    return said("slept")


def child(seconds):
    return said(f"exit {subprocess.call(['sleep', str(seconds)])}")


def reply_with(line):
    return line


TOOLS = {"sleep": sleep, "child": child, "reply_with": reply_with, "show": lambda value: said(ascii(value))}

for line in sys.stdin:
    request = json.loads(line)
    if "id" not in request:
        if os.environ.get("REFUSE_NOTIFICATIONS"):
            refusal = {"code": int(os.environ["REFUSE_NOTIFICATIONS"]), "message": "What is this?"}
            print(json.dumps({"jsonrpc": "2.0", "id": None, "error": refusal}), flush=True)
        continue
    if request["method"] == "tools/call":
        reply = TOOLS[request["params"]["name"]](**request["params"]["arguments"])
    elif request["method"] == "tools/list":
        tools = [{"name": name, "description": "half \ud83d", "inputSchema": {"type": "object"}} for name in TOOLS]
        reply = json.dumps({"jsonrpc": "2.0", "id": "ID", "result": {"tools": tools}})
    else:
        hello = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        reply = json.dumps({"jsonrpc": "2.0", "id": "ID", "result": hello})
    print(reply.replace('"ID"', json.dumps(request["id"])), flush=True)
