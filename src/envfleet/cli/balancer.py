"""`envfleet balancer`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def listening_arguments(parser: ArgumentParser) -> None:
    """Add the flags that a node and a balancer share."""
    parser.epilog = "The fleet's secret is read from ENVFLEET_SECRET."
    parser.add_argument("--host", default="127.0.0.1", help="address to listen on; TLS is used unless it is loopback")
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--port-file", type=Path, metavar="FILE", help="where to write the port once it is open")
    parser.add_argument(
        "--public-host", action="append", default=[], metavar="NAME", help="a name or address for the certificate"
    )
    parser.add_argument("--owner", type=int, metavar="PID", help="end when this process does")


def arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--name", default="", help="default: the name in the nodes' spec")
    parser.add_argument("--node", action="append", default=[], metavar="URL", help="a node to serve; repeat for more")
    parser.add_argument("--dir", type=Path, help="where snapshots are kept; default: under ENVFLEET_HOME")
    listening_arguments(parser)


def main(args: Namespace) -> None:
    import uvloop

    from envfleet import auth
    from envfleet.balancer import app
    from envfleet.system.tuning import prepare_process
    from envfleet.wire.serving import Address

    secret, address = auth.secret_from_environment(), Address(args.host, args.port, args.port_file, args.public_host)
    prepare_process()
    uvloop.run(app.serve(args.name, secret, address, args.node, args.owner, args.dir))
