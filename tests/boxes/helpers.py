from core.helpers import python

SERVE = """
import socket, threading
def serve(listener):
    while True:
        with listener.accept()[0] as client:
            client.sendall({word!r}.encode())
threading.Thread(target=serve, args=[socket.create_server(({host!r}, 8000))], daemon=True).start()
"""
ASK = "import socket\nwith socket.create_connection(('localhost', 8000)) as link: result = link.recv(99).decode()"


async def reaches(rollout, host, port):
    return await python(rollout, f"import socket; result = socket.socket().connect_ex(({host!r}, {port}))") == 0
